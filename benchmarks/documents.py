"""Measure the document readers.

python -m benchmarks.documents growth           CPU time and memory, for a long document and ten times that
python -m benchmarks.documents spec SPEC.txt    the examples of the CommonMark or GFM specification
"""

import argparse
import re
import time
import tracemalloc
from collections import Counter
from html import unescape
from pathlib import Path

from dlmsteer.tasks.rewrite.passages import Splitter, assembled, join
from dlmsteer.text import formats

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


def growth(characters: int) -> None:
    print("format    characters  CPU s  µs/character  peak MB  bytes/character")
    for format, section in SECTIONS.items():
        for size in (characters, 10 * characters):
            text = section * (size // len(section))
            start = time.process_time()
            Splitter().passages(text, 24, format)
            seconds = time.process_time() - start
            tracemalloc.start()
            Splitter().passages(text, 24, format)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(
                f"{format:9} {size:10,} {seconds:6.2f} {seconds / size * 1e6:13.1f}",
                f"{peak / 1e6:8.1f} {peak / size:16.0f}",
            )


def markup(text: str) -> list[str]:
    return [item for _, item in formats.structure(text, "markdown")]


def faults(text: str, reference: str) -> dict[str, bool]:
    """The reference's prose is its text outside code and addresses. Words are counted, so each one must be found."""
    passages = Splitter().passages(text, 1, "markdown")
    rest = Splitter().rest(text, passages, "markdown")
    unread = rest.asides + rest.unread
    changes = [
        (each, "".join(p.space + ("word" if p.text.isalpha() and not p.protected else p.text) for p in each.pieces))
        for each in passages
    ]
    read = " ".join([*(unescape(join(each.pieces)) for each in passages), *(text[a:b] for a, b in unread)])
    verbatim = " ".join(
        text[a:b] for a, b, role in formats.read(text, "markdown").runs() if role == formats.Role.VERBATIM
    )
    prose = unescape(re.sub(r"<[^<>]*>", " ", NOT_PROSE.sub(" ", ADDRESS.sub(" ", reference))))
    missing = Counter(WORD.findall(prose)) - Counter(WORD.findall(read))
    return {
        "passages are not exact spans": any(text[each.start : each.end] != join(each.pieces) for each in passages),
        "new words change the structure": markup(assembled(text, changes)) != markup(text),
        "prose is in no passage and not flagged": bool(missing),
        "of those, it is not an address, an identifier or a wikilink either": bool(
            missing - Counter(WORD.findall(verbatim))
        ),
        "some span is flagged as unread": bool(unread),
    }


def spec(path: Path) -> None:
    examples = EXAMPLE.findall(path.read_text(encoding="utf-8").replace("→", "\t"))
    found = [faults(*each) for each in examples]
    print(f"{len(examples)} examples")
    for name in found[0]:
        numbers = [number for number, each in enumerate(found, 1) if each[name]]
        print(f"{len(numbers):4} {name}", *numbers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["growth", "spec"])
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--characters", type=int, default=50_000, help="of the long document")
    arguments = parser.parse_args()
    growth(arguments.characters) if arguments.what == "growth" else spec(arguments.path)
