"""Hold the Markdown reader to a specification, and time the readers on long documents."""

import re
import time
import tracemalloc
from collections import Counter, defaultdict
from html import unescape
from pathlib import Path

from benchmarks.common import new_app
from dlmsteer.tasks.rewrite.passages import Passage, Splitter, assembled, join
from dlmsteer.text import formats

app = new_app(__doc__)

PROSE = "The parcel left our depot on Monday, and it should reach you soon.\nTell us if it does not. "
SECTIONS = {
    "markdown": f"## Delivery\n\n{PROSE}See [the guide](a.md) or run `track`.\n\n- {PROSE}\n\n"
    "| a | b |\n|-|-|\n| c | d |\n\n",
    "mdx": f'<Card size={{2}}>\n\n{PROSE}It weighs {{kg * 2}} in <Unit of="mass" />.\n\n</Card>\n\n',
    "html": f'<div class="note"><p>{PROSE}See <a href="a.html">the guide</a> &amp; <code>track</code>.</p></div>\n',
    "text": f"{PROSE}You have {{n, plural, one {{# parcel}} other {{# parcels}}}}, %s.\n\n> {PROSE[:60]}\n\n",
}
EXAMPLE = re.compile(r"^`{32} example[^\n]*\n(.*?)^\.\n(.*?)^`{32}$", re.MULTILINE | re.DOTALL)
NOT_PROSE = re.compile(r"<(pre|code|script|style|textarea)\b.*?</\1>|<!--.*?-->|<\?.*?\?>|<!\[CDATA.*?]]>", re.DOTALL)
ADDRESS = re.compile(r'<a href="[^"]*">[^<\s]*(?:[:@]|www\.)[^<\s]*</a>')
WORD = re.compile(r"[^\W\d_]+")


@app.command()
def growth(characters: int = 50_000) -> None:
    """Find the passages of a long document in each format, and of one ten times as long."""
    print("format    characters  CPU s  peak MB")
    for format, section in SECTIONS.items():
        for size in (characters, 10 * characters):
            text = section * (size // len(section))
            start = time.process_time()
            Splitter(format=format).passages(text, 24)
            elapsed = time.process_time() - start
            tracemalloc.start()  # in a second run, since tracing is slow
            Splitter(format=format).passages(text, 24)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            print(f"{format:9} {size:10,} {elapsed:6.2f} {peak / 1e6:8.1f}")


@app.command()
def spec(path: Path) -> None:
    """List the examples of CommonMark's or GFM's spec.txt in which the reader has each fault."""
    examples = EXAMPLE.findall(path.read_text(encoding="utf-8").replace("→", "\t"))
    numbers_by_fault = defaultdict(list)
    for number, (markdown, html) in enumerate(examples, 1):
        for fault, is_present in faults(markdown, html).items():
            numbers_by_fault[fault] += [number] if is_present else []
    print(f"{len(examples)} examples")
    for fault, numbers in numbers_by_fault.items():
        print(f"{len(numbers):4} {fault}", *numbers)


def faults(markdown: str, html: str) -> dict[str, bool]:
    """Say which faults the reader has on one example. `html` is the specification's rendering of it."""
    passages = Splitter(format="markdown").passages(markdown, 1)
    rest = Splitter(format="markdown").rest(markdown, passages)
    flagged = [markdown[start:end] for start, end in rest.asides + rest.unread]
    judged = [unescape(join(passage.pieces)) for passage in passages]
    runs = formats.read(markdown, "markdown").runs()
    verbatim = [markdown[start:end] for start, end, role in runs if role == formats.Role.VERBATIM]
    missed = count_words([prose_of(html)]) - count_words(judged + flagged)
    reworded = assembled(markdown, [(passage, with_new_words(passage)) for passage in passages])
    are_exact = all(markdown[passage.start : passage.end] == join(passage.pieces) for passage in passages)
    return {
        "passages are not exact spans": not are_exact,
        "new words change the structure": markup(reworded) != markup(markdown),
        "prose is in no passage and not flagged": bool(missed),
        "of those, it is not an address, an identifier or a wikilink either": bool(missed - count_words(verbatim)),
        "some span is flagged as unread": bool(flagged),
    }


def prose_of(html: str) -> str:
    """Return the text outside code, addresses and tags."""
    without_code = NOT_PROSE.sub(" ", ADDRESS.sub(" ", html))
    return unescape(re.sub(r"<[^<>]*>", " ", without_code))


def count_words(texts: list[str]) -> Counter[str]:
    return Counter(WORD.findall(" ".join(texts)))


def with_new_words(passage: Passage) -> str:
    """Replace every word that a rewrite may change."""
    text = ""
    for piece in passage.pieces:
        is_free = piece.text.isalpha() and not piece.protected
        text += piece.space + ("word" if is_free else piece.text)
    return text


def markup(markdown: str) -> list[str]:
    return [item for _, item in formats.structure(markdown, "markdown")]
