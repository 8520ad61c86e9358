"""Generated documents keep their structure, and all of their prose is read.

In them "plum" is always prose, and "rock" never is.
"""

import random
import re

import pytest
from markdown_it import MarkdownIt

from dlmsteer import InputError
from dlmsteer.tasks.rewrite.passages import Splitter, assembled, join, shown, spliced
from dlmsteer.text.formats import FORMATS
from tests.text.reading import markup

ANY = ["plum", "ripe plum,", "%(rock)s", "{{ rock | rock }}", "{rock}", "https://rock.org/rock", "3.5", "é"]
ANY += ["{rock, plural, one {plum #} other {plum}}", "{% if rock %}plum{% endif %}", "<b>plum</b>"]
MARKED = [*ANY, "`rock`", "**plum**", "[plum](rock)", "$rock^2$", "[[rock]]", "![plum](rock)", "<code>rock</code>"]
INLINE = {
    "text": [*ANY, "`rock`", "*plum*"],
    "mail": ANY,
    "markdown": [*MARKED, "[^rock]", "[[rock#rock]]", "&amp;", "\\*"],
    "mdx": [*MARKED, "{rock + 1}", "<Rock a={{b: 'rock'}} />"],
    "html": [*ANY, '<a href="rock">plum</a>', "<code>rock</code>", "&amp;", "<!-- rock -->"],
}
SHARED = ["¶", "¶\n¶", "- ¶\n- ¶", "1. ¶\n   ¶", "```\nrock\n```"]
BLOCKS = [*SHARED, "## ¶", "> ¶\n> ¶", "> [!NOTE]\n> ¶", "|¶|¶|\n|-|-|\n|¶|¶|", ":::rock\n¶\n:::", "$$\nrock\n$$"]
FRAMES = {
    "text": [*SHARED, "> ¶\n> ¶", "    ¶"],
    "mail": [*SHARED, "> rock\n> rock", "    ¶"],
    "markdown": [*BLOCKS, "!!! rock\n\n    ¶", "[^rock]: ¶", "[rock]: /rock", "¶\n===", "<pre>\n\nrock\n</pre>"],
    "mdx": [*BLOCKS, "export const rock = 'rock'", '<Rock a="rock">\n    ¶\n</Rock>', "{/* rock */}"],
    "html": [
        "<p>¶\n  ¶</p>",
        "<ul><li>¶<li>¶</ul>",
        "<pre>rock</pre>",
        "<script>rock<b</script>",
        "<h1 id=rock>¶</h1>",
    ],
}


def document(format, seed):
    draw = random.Random(seed)

    def sentence(_):
        return f"The plum is {' '.join(draw.choices(INLINE[format], k=draw.randint(1, 4)))} now."

    text = re.sub("¶", sentence, "\n\n".join(["¶", *draw.choices(FRAMES[format], k=draw.randint(1, 5))]))
    return text.replace("\n", draw.choice(["\n", "\r\n"]))


@pytest.mark.parametrize("format", FORMATS)
def test_all_prose_is_rewritten_and_nothing_else(format):
    for seed in range(120):
        text = document(format, seed)
        passages = Splitter(format=format).passages(text, 24)
        changes = [(p, join(spliced(p.pieces, shown(p.pieces).replace("plum", "big green pear")))) for p in passages]
        result = assembled(text, changes)
        assert "plum" not in result, text
        assert re.sub(r"[\s>]", "", result) == re.sub(r"[\s>]", "", text.replace("plum", "biggreenpear")), text
        assert not any("rock" in piece.shown.lower() for each in passages for piece in each.pieces), text
        assert markup(result, format) == markup(text, format), text
        if format == "markdown":  # by a parser that is not set up as ours is
            assert tags(result) == tags(text), text


def tags(text):
    return re.findall(r"<[^>]*>", MarkdownIt().enable("table").render(text).replace("big green pear", "plum"))


@pytest.mark.parametrize("format", [*FORMATS, None])
def test_passages_are_exact_spans_of_any_text(format):
    draw = random.Random(0)
    parts = [
        *" \r\n\t.aA'1{}`\u0301<>&;![]()|-*#\\\0$%:^\xa0\x0c\ufeff",
        "\n\n",
        "    ",
        "&amp;",
        "<b>",
        "!!! a",
        "[^a]:",
    ]
    for _ in range(400):
        text, end = "".join(draw.choices(parts, k=draw.randint(0, 30))), 0
        try:
            passages = Splitter(format=format).passages(text)
        except InputError:
            assert "{" in text  # which MDX needs closed
            continue
        for passage in passages:
            assert end <= passage.start, text
            assert text[passage.start : (end := passage.end)] == join(passage.pieces), text
