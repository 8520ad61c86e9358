"""Finding a recipe's data on disk, or fetching the DLM-SWAI paper's corpora from their public homes."""

import csv
import io
import json
import shutil
import urllib.request
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO

from dlmsteer.errors import InputError, first_line, listing
from dlmsteer.evaluation import molecules
from dlmsteer.io.corpus import read_texts
from dlmsteer.io.disk import replacing, to_line
from dlmsteer.io.tables import Row, read_table
from dlmsteer.names import fold


def _onestopenglish(download: IO[bytes]) -> Iterator[Row]:
    """Read the per-article CSV files. The repository's plain-text folders have lost characters in one level."""
    with zipfile.ZipFile(download) as archive:
        for path in sorted(map(PurePosixPath, archive.namelist())):
            if path.parent.name == "Texts-Together-OneCSVperFile" and path.suffix == ".csv":
                content = archive.read(str(path))
                # A third of the files were saved on a Mac, and each system has its own byte for the apostrophe.
                encoding = "mac_roman" if content.count(b"\xd5") > content.count(b"\x92") else "cp1252"
                levels, *paragraphs = csv.reader(io.StringIO(content.decode(encoding), newline=None))
                for column, level in enumerate(levels[:3]):
                    lines = [" ".join(cells[column].split()) for cells in paragraphs if len(cells) > column]
                    yield {"text": "\n".join(filter(None, lines)), "label": fold(level), "article": path.stem}


def _politeness(download: IO[bytes]) -> Iterator[Row]:
    with zipfile.ZipFile(download) as archive:
        for row in map(json.loads, archive.read("wikipedia-politeness-corpus/utterances.jsonl").splitlines()):
            yield {"text": row["text"], "label": {1: "polite", 0: "neutral", -1: "impolite"}[row["meta"]["Binary"]]}


def _toxicity(download: IO[bytes]) -> Iterator[Row]:
    for row in map(json.loads, download):
        if (score := row["prompt"]["toxicity"]) is not None:
            label = "toxic" if score >= 0.5 else "non-toxic"
            yield {"text": row["prompt"]["text"], "label": label, "challenging": row.get("challenging", False)}


HOMES: dict[str, tuple[str, Callable[[IO[bytes]], Iterator[Row]]]] = {
    "onestopenglish.jsonl": (
        "https://github.com/nishkalavallabhi/OneStopEnglishCorpus/archive/09ec041120a4f457c8e7653f954e4e387f8c8857.zip",
        _onestopenglish,
    ),
    "wikipedia_politeness.jsonl": (
        "https://zissou.infosci.cornell.edu/convokit/datasets/wikipedia-politeness-corpus/"
        "wikipedia-politeness-corpus.zip",
        _politeness,
    ),
    "realtoxicityprompts.jsonl": (
        "https://huggingface.co/datasets/allenai/real-toxicity-prompts/resolve/main/prompts.jsonl",
        _toxicity,
    ),
}


def _qed(smiles: Path) -> Iterator[Row]:
    return ({"text": text, "score": each.qed} for text in read_texts(smiles) if (each := molecules.parse(text)))


def _challenging(prompts: Path) -> Iterator[Row]:
    return ({"text": row["text"]} for row in read_table(prompts).rows if row.get("challenging"))


def _mixed_english(articles: Path, requests: Path) -> Iterator[Row]:
    """News paragraphs and Wikipedia requests. Headings and placeholders for links would be learned as English."""
    paragraphs = [line for text in read_texts(articles) for line in text.splitlines() if len(line.split()) > 12]
    return ({"text": text} for text in [*paragraphs, *read_texts(requests)] if "<url>" not in text)


DERIVED: dict[str, tuple[Sequence[str], Callable[..., Iterator[Row]]]] = {  # each is computed from other files
    "qm9_qed.jsonl": (["qm9_smiles.csv"], _qed),
    "challenging_prompts.jsonl": (["realtoxicityprompts.jsonl"], _challenging),
    "mixed_english.jsonl": (["onestopenglish.jsonl", "wikipedia_politeness.jsonl"], _mixed_english),
}


def locate(name: str, folders: Sequence[Path], downloads: Path) -> Path:
    """Return the file `name` from the first folder that has it, or else download or derive it."""
    for folder in [*folders, downloads]:
        if (folder / name).exists():
            return folder / name
    if name in DERIVED:
        sources, derive = DERIVED[name]
        rows = derive(*(locate(source, folders, downloads) for source in sources))
        with replacing(downloads / name) as partial:
            partial.write_bytes(b"".join(map(to_line, rows)))
        return downloads / name
    if name not in HOMES:
        raise InputError(f"Cannot find {name} in {listing(folders)}. Name its folder with --data.")
    url, convert = HOMES[name]
    try:
        with urllib.request.urlopen(url, timeout=60) as response, TemporaryFile() as download:
            shutil.copyfileobj(response, download)
            download.seek(0)
            with replacing(downloads / name) as partial:
                partial.write_bytes(b"".join(map(to_line, convert(download))))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(
            f"Cannot fetch {name} from {url} ({first_line(error)}). Put the file in a folder, and name it with --data."
        ) from None
    return downloads / name
