"""What each reader takes for prose."""

import pytest

from dlmsteer import InputError
from dlmsteer.text.formats import FORMATS, MOST_CHARACTERS, format_of, structure
from tests.text.reading import asides, markup, read, unread

MARKDOWN = {
    "> [!CAUTION]\n> Mind the step.": ["Mind the step."],
    "> [!tip]- Short cut\n> Go left.": ["Short cut", "Go left."],
    "Ask first.[^house-rules]\n\n[^house-rules]: One rule.\n\n    Another rule.": [
        *("Ask first.{A}", "One rule.", "Another rule.")
    ],
    '!!! danger "Hot oven"\n\n    Wear gloves.\n\n!!! note\n    Or wait.': ["Hot oven", "Wear gloves.", "Or wait."],
    '=== "Linux"\n\n    Use the shell.': ["Linux", "Use the shell."],
    ":::tip[Good idea]\nSleep on it.\n:::": ["Good idea", "Sleep on it."],
    "So $x_1 * \\text{bad}$ and \\(a^2\\) hold.\n\n$$\nbad = 1\n$$": ["So {A} and {B} hold."],
    "\\begin{align}\nbad\n\\end{align}\n\nIt holds.": ["It holds."],
    "It was $5, a lousy price in US$ today.": ["It was $5, a lousy price in US$ today."],
    "See [[bad page]] or [[bad page|this mess]].": ["See {A} or {B}this mess{C}."],
    "Read [the dull guide](a.md 'x') and ![a dull chart](b.png).": [
        "Read {A}the dull guide{B} and {C}a dull chart{D}."
    ],
    "|a|b|\n|-|-|\n|`x \\| y` is slow|b \\| c|": ["a", "b", "{A} is slow", "b {A} c"],
    "---\ntitle: Bad\ntags:\n  - bad\n---\n# Title {#bad}\n- [ ] Do it": ["Title", "Do it"],
    "---\nNote: not front matter.\n\nIt has prose in it\n\n---\n": ["Note: not front matter.", "It has prose in it"],
    "Put <kbd> or <script> here.\n\nIt is slow.": ["Put {A} or", "here.", "It is slow."],
    '<a id="x">\n\nIt is slow.': ["It is slow."],
    "Term\n: Its meaning.": ["Term", "Its meaning."],
    "# Hello World\n\n> It is slow.": ["Hello World", "It is slow."],
}
MDX = {
    "import A from './bad'\nexport const b = {\n  c: 'bad',\n\n  d: 1,\n}\n\nIt is slow.": ["It is slow."],
    '<Tabs a={{b: {c: "}"}}}\n\n  d="bad > e">\n    It is slow.\n\n    So is this.\n</Tabs>': [
        "It is slow.",
        "So is this.",
    ],
    "It has {items.filter(x => x > 1).length} <Em a={1 > 2}>slow</Em> parts.": ["It has {A} {B}slow{C} parts."],
    "{/* bad */}\n\nRun <code>bad</code> or `{`.": ["Run {A} or {B}."],
}
HTML = {
    "<title>Slow</title><style>p {bad: 1}</style><script>if (a<b) '<p>bad'</script><p>It *is*.": ["Slow", "It *is*."],
    "<p>It doesn&rsquo;t&nbsp;suit a caf&eacute; &amp; bar.</p>": ["It doesn't suit a café & bar."],
    '<p>See <a href="x" title="a > b">this mess</a>.<br>Or 1 < 2.</p>': ["See {A}this mess{B}.", "Or 1 < 2."],
    "<p>Set <var>n to it.</p><p>It is <var>bad</var> slow.</p>": ["Set {A}n to it.", "It is {A} slow."],
    '<div>Sorry.</div><div class="gmail_quote"><div>You oaf.</div>Oaf.</div><p>It works.</p>': ["Sorry.", "It works."],
}
TEXT = {
    "Some news.\n\n\tThe van was late and dirty.": ["Some news.", "The van was late and dirty."],
    "??? what a mess": ["??? what a mess"],
    "Note\n\n    you owe me $5 and an apology": ["Note", "you owe me $5 and an apology"],
}
CASES = {"markdown": MARKDOWN, "mdx": MDX, "html": HTML, "text": TEXT}


@pytest.mark.parametrize(("format", "text"), [(format, text) for format in CASES for text in CASES[format]])
def test_the_prose_is_read_and_nothing_else(format, text):
    assert read(text, format) == read(text.replace("\n", "\r\n"), format) == CASES[format][text]
    assert not unread(text, format)


def test_front_matter_is_known_with_any_line_end():
    text = "---\nlayout: post\ntitle: Oafs\n---\n\nIt was\nslow.\n\n- So is this"
    for newline in ("\n", "\r\n", "\r"):
        own = text.replace("\n", newline)
        assert (read(own, "markdown"), asides(own, "markdown")) == (["It was slow.", "So is this"], ["Oafs"])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "slot", ["%s", "%2$d", "%@", "%.2f", "%(who)s", "{0}", "{who}", "${who}", "{{ a | b('*') }}", "{n, number, ::x}"]
)
def test_a_placeholder_survives(format, slot):
    assert read(f"Send {slot} to {slot}, 50% of it.", format) == ["Send {A} to {B}, 50% of it."]


@pytest.mark.parametrize("format", FORMATS)
def test_each_branch_is_a_passage(format):
    icu = "{g, select,\n  she {{n, plural, offset:1 =0 {Go} other {She has # for {who}.}}}\n  other {They left.}}"
    assert read(icu, format) == ["Go", "She has {A} for {B}.", "They left."]
    assert read("{% if a < b %}Pay now.{% else %}Go{# bad #}{% endif %}", format) == ["Pay now.", "Go"]


@pytest.mark.parametrize(
    ("text", "flagged"),
    [
        ("# Log\n\n    The van was late and dirty.\n", "The van was late and dirty."),
        ("Log\n\n    the van was late and dirty\n", "the van was late and dirty"),
        ("Run it.\n```\nls\n\nThe van was late and dirty.\n", "The van was late and dirty."),
        ("# Deep\n" + "> " * 30 + "late", "> " * 30 + "late"),
        ("If a <b and you are a fool> then stop.", "<b and you are a fool>"),
        ("# Code\n<pre>\n\nlate", "<pre>\n\nlate"),
    ],
)
def test_what_cannot_be_read_safely_is_flagged(text, flagged):
    assert unread(text, "markdown") == [flagged]


@pytest.mark.parametrize(
    ("format", "text", "found"),
    [
        ("markdown", "+++\nslug = 'a-b'\nteaser = 'for dim people'\n+++\nHi.", ["for dim people"]),
        ("markdown", 'See [this](a.md "oafs") now.\n\n[b]: /b "more oafs"', ["oafs", "more oafs"]),
        ("html", '<p class="big red"><img src=a.png alt=oaf><a aria-label="Oaf" href="/a">Hi.</a>', ["oaf", "Oaf"]),
        ("mdx", '<Card size="big" heading="you great oaf" />\n\nHi.', ["you great oaf"]),
        (
            "markdown",
            "Hi.\n\n{{< chart >}}\noaf --> dolt\n{{< /chart >}}",
            ["{{< chart >}}\noaf --> dolt\n{{< /chart >}}"],
        ),
    ],
)
def test_text_outside_the_body_is_an_aside(format, text, found):
    assert (asides(text, format), unread(text, format)) == (found, [])


@pytest.mark.parametrize(
    ("text", "passages"),
    [
        ("<p>Dear <%= who.name %>, pay<% if late %> now<% end %></p>", ["Dear {A}, pay", "now"]),
        ("<p>Dear <?= $who ?>, pay.<?php endif; ?></p>", ["Dear {A}, pay."]),
        ("Ask @li@awful.example about #24awful and #7.", ["Ask {A} about {B} and #7."]),
    ],
)
def test_template_tags_and_handles_are_kept(text, passages):
    assert read(text, "html") == read(text, "markdown") == passages


def test_a_file_name_tells_the_format():
    names = ["a/B.MD", "b.mdx", "c.html.j2", "d.txt", "NOTES"]
    assert [format_of(each) for each in names] == ["markdown", "mdx", "html", "text", "text"]
    with pytest.raises(InputError, match=r"\.rst file"):
        format_of("a.rst")


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="limit is 1,000,000"):
        structure("a" * (MOST_CHARACTERS + 1))
    with pytest.raises(InputError, match="no reader"):
        read("a", "rst")
    with pytest.raises(InputError, match="not valid MDX"):
        read("a { b c", "mdx")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("comment", ["<!-- dlmsteer {} -->", "{{/* dlmsteer {} */}}"])
def test_comments_switch_reading_off(format, comment):
    off, on = comment.format("off"), comment.format("on")
    text = f'One.\n\n{off}\nTwo <img alt="It was late and dirty.">.\n{on}\n\nThree. {off} Four.'
    assert read(text, format) == ["One.", "Three."]
    assert not unread(text, format) + asides(text, format)


@pytest.mark.parametrize("on", ["dlmsteer ON", "Dlmsteer: on", "dlmsteer onn"])
def test_a_switch_is_on_however_it_is_spelt(on):
    assert read(f"<!-- dlmsteer off -->\n\nOne.\n\n<!-- {on} -->\n\nTwo.", "markdown") == ["Two."]


def test_a_switch_in_code_is_only_an_example():
    text = "Write `<!-- dlmsteer off -->`.\n\n```\n{/* dlmsteer off */}\n```\n\nGo."
    assert read(text, "markdown") == ["Write {A}.", "Go."]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("`a`", "`b`"),
        ("(x.md)", "(y.md)"),
        ("*it*", "it"),
        ("%s", "%d"),
        ("# ", "## "),
        ("code", "mode"),
        ("[ref] ", "[fer] "),
    ],
)
def test_structure_differs_with_all_but_prose(old, new):
    text = "# Use `a`\n\nSee [ref] and [this](x.md) for *it*, %s.\n\n```\ncode\n```\n\n[ref]: /a\n[fer]: /a\n"
    assert markup(text) == markup(text.replace("See", "Do look\nat").replace("this", "that page"))
    assert markup(text) != markup(text.replace(old, new, 1))
