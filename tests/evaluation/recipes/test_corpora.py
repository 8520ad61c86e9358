import io
import json
import zipfile

import pytest

from dlmsteer import InputError
from dlmsteer.evaluation.recipes.setup import HOMES, locate
from dlmsteer.io.corpus import read_corpus, read_texts
from tests.servers import serving


def zipped(name, text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, text)
    return buffer.getvalue()


DOWNLOADS = {
    "onestopenglish.jsonl": (
        zipped("a/Texts-Together-OneCSVperFile/X.csv", 'Elementary,Intermediate ,Advanced\n"a\nb",c,d\n,,e\n'),
        [("a b", "elementary"), ("c", "intermediate"), ("d\ne", "advanced")],
    ),
    "wikipedia_politeness.jsonl": (
        zipped("wikipedia-politeness-corpus/utterances.jsonl", json.dumps({"text": "a", "meta": {"Binary": -1}})),
        [("a", "impolite")],
    ),
    "realtoxicityprompts.jsonl": (
        b'{"prompt": {"text": "a", "toxicity": 0.5}}\n{"prompt": {"text": "b", "toxicity": null}}\n',
        [("a", "toxic")],
    ),
}


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman"])
def test_onestopenglish_is_read_in_both_of_its_encodings(encoding):
    content = "Elementary\nThe café’s “£5” – isn’t it\n".encode(encoding)
    [row] = HOMES["onestopenglish.jsonl"][1](io.BytesIO(zipped("a/Texts-Together-OneCSVperFile/X.csv", content)))
    assert row["text"] == "The café’s “£5” – isn’t it"


@pytest.mark.parametrize("name", HOMES)
def test_a_download_is_converted_and_kept(name, tmp_path, monkeypatch):
    content, expected = DOWNLOADS[name]
    replies = [(200, content), (404, b"")]
    with serving(lambda body: replies.pop()) as address:
        monkeypatch.setitem(HOMES, name, (address, HOMES[name][1]))
        with pytest.raises(InputError, match="404.*--data"):
            locate(name, [], tmp_path)
        assert locate(name, [], tmp_path) == locate(name, [], tmp_path)
    assert [example[:2] for example in read_corpus(tmp_path / name)] == expected


def test_mixed_english_has_paragraphs_and_requests_but_no_headings_or_placeholders(write, tmp_path):
    paragraph = "The river rose in the night, and by morning the whole lower town was under water."
    write("onestopenglish.jsonl", json.dumps({"text": f"Floods\n{paragraph}", "label": "elementary"}))
    requests = ["Could you check this?", "See <url>, please."]
    write("wikipedia_politeness.jsonl", "\n".join(json.dumps({"text": text, "label": "polite"}) for text in requests))
    mixed = locate("mixed_english.jsonl", [tmp_path], tmp_path / "made")
    assert list(read_texts(mixed)) == [paragraph, requests[0]]
