from types import SimpleNamespace

import pytest

from dlmsteer.io.storage import cache_folder, cached_json, entries


def test_a_result_is_computed_once_and_a_bad_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached_json("derived", "a", lambda: 1) == cached_json("derived", "a", None) == 1
    assert cached_json("derived", "b", lambda: 2) == 2
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(b"cut off")
    assert cached_json("derived", "a", lambda: 3) == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert cached_json("derived", "a", lambda: 4) == 4


@pytest.mark.parametrize(("kind", "expected"), [("derived", "new"), ("checks", "new"), ("verdicts", "old")])
def test_an_upgrade_drops_only_what_depends_on_our_code(tmp_path, monkeypatch, kind, expected):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached_json(kind, "key", lambda: "old")
    monkeypatch.setattr("dlmsteer.defaults.VERSION", "later")
    assert cached_json(kind, "key", lambda: "new") == expected


def test_no_flipped_bit_of_an_entry_changes_its_value(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    value = {"probability": 0.125, "reason": "curt"}
    cached_json("checks", "key", lambda: value)
    [path] = entries("checks")
    whole = path.read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        assert cached_json("checks", "key", lambda: value) == value


def test_clearing_leaves_no_file_of_any_kind(cli, write, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("verdicts/a.json", "retired/deep/b.bin", "weights/.c.partial/c", "loose"):
        write(f"dlmsteer/{name}", "private")
    other = write("other-program/kept", "theirs")
    assert "verdicts: deleted 1 files" in cli("cache", "--clear").out
    assert not any(path.is_file() for path in cache_folder().rglob("*"))
    assert other.exists()


@pytest.mark.parametrize("option", [["--steer", "guide:mine=calm"], ["--steer", "prompt:mine/a=calm"]])
def test_verdicts_are_made_again_when_a_file_that_an_option_names_changes(cli, write, monkeypatch, option):
    calls = []
    model = SimpleNamespace(check=lambda **_: calls.append(1) or [SimpleNamespace(findings=[])])
    monkeypatch.setattr("dlmsteer.cli.options.ModelOptions.load", lambda self: model)
    for content in ("first", "first", "later"):
        write("mine/a", content)
        assert cli("check", write("page.md", "Shut the gate."), "--style", "calm", *option).status == 0
    assert len(calls) == 2
