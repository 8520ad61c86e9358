"""Nothing that a user's file holds or allows is lost when it is written, and no slip passes for a text."""

import io
import os
import stat
import struct
import subprocess
from pathlib import Path

import pytest

from dlmsteer import InputError
from dlmsteer.api import Event, Result
from dlmsteer.cli.documents import names_a_file
from dlmsteer.cli.options import ModelOptions
from dlmsteer.io.disk import replacing
from dlmsteer.io.tables import read_table
from dlmsteer.options import parse_spec
from dlmsteer.tasks.base import Outcome
from tests import servers
from tests.tasks.rewrite.scripted import Scripted

CURT, POLITE = "Move your van.", "Could you move your van?"
LATE, DOUBTED = "The rent is late.", "The rent is early."
ACL = "system.posix_acl_access"
# Linux's form of an ACL that lets user 4321 read and write, and the file's group do nothing.
ENTRIES = [(1, 6, -1), (2, 6, 4321), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
SHARED = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)


@pytest.fixture
def rewrite(cli, monkeypatch):
    """rewrite(*arguments) runs the command with a model that passes POLITE, doubts DOUBTED, and calls `meanwhile`."""

    class Model:
        def run(self, texts, options):
            rewrite.meanwhile()
            [text] = texts
            passages = [
                Outcome(source=old, text=new, status=status, start=text.index(old))
                for old, new, status in [(CURT, POLITE, "reached"), (LATE, DOUBTED, "closer")]
                if old in text
            ]
            review = {"rewrite_status": "closer" if LATE in text else "reached", "needs_review": LATE in text}
            new = text.replace(CURT, POLITE).replace(LATE, DOUBTED)
            row = {"index": 0, "sample": 0, "task": "rewrite", "target": None, "finish_reason": "stop"}
            yield Event.of(Result(input=text, text=new, passages=options.trace and passages, **row, **review))

    def rewrite(*arguments):
        return cli("rewrite", *arguments, "--style", "kind")

    rewrite.meanwhile = lambda: None
    monkeypatch.setattr(ModelOptions, "load", lambda self: Model())
    return rewrite


@pytest.mark.parametrize("how", [["--in-place"], ["-o", "./note.md", "--overwrite"]])
def test_only_what_passed_is_written_over_a_document_and_the_rest_is_a_diff(rewrite, write, how):
    path = write("note.md", f"{CURT}\n\n{LATE}\n")
    ran = rewrite("note.md", *how)
    assert (ran.status, path.read_text()) == (1, f"{POLITE}\n\n{LATE}\n")
    subprocess.run(["git", "apply", "-p0"], input=ran.out.encode(), check=True)
    assert path.read_text() == f"{POLITE}\n\n{DOUBTED}\n"


def test_doubted_changes_are_written_when_asked_for(rewrite, write):
    path = write("note.md", LATE)
    assert rewrite("note.md", "--in-place", "--accept-doubted")[:2] == (0, "")
    assert path.read_text() == DOUBTED


def test_passages_go_back_to_their_own_places(cli, checkpoint, write):
    old, new = "This fence of yours is rubbish.", "This fence of yours is weak."
    page = f"\ufeff# Café\r\n\r\n- {old}\r\n\r\nSee `a b` *now*.\r\n\r\n{old}\r\n"
    chat = Scripted()
    chat.drafts = [new]
    with servers.serving(chat) as address:
        models = ["--drafter", f"s@{address}", "--reader", f"s@{address}", "--model", checkpoint()]
        cli("rewrite", write("page.md", page), "--in-place", "--style", "kind", *models)
    assert Path("page.md").read_bytes() == page.replace(old, new).encode()


@pytest.mark.parametrize(
    ("target", "how"),
    [
        ("new.md", ["-o", "new.md"]),
        ("new.md", ["-o", "new.md", "--overwrite"]),
        ("note.md", ["-o", "note.md", "--overwrite"]),
        ("note.md", ["--in-place"]),
    ],
)
def test_what_is_saved_during_the_run_stays(rewrite, write, target, how):
    write("note.md", CURT)
    rewrite.meanwhile = lambda: write(target, "Typed just now")
    assert (rewrite("note.md", *how).status, Path(target).read_text()) == (2, "Typed just now")
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("cause", ["read-only", "hard links"])
def test_a_file_that_cannot_be_replaced_as_it_is_is_refused_before_the_work(rewrite, model, mood, write, cause):
    paths = [write("note.md", CURT), write("run.csv", "mine"), write("a.safetensors", "")]
    for path in paths:
        path.chmod(0o444) if cause == "read-only" else Path(f"{path}.twin").hardlink_to(path)
    rewrite.meanwhile = pytest.fail
    assert cause in rewrite("note.md", "--in-place").err
    with pytest.raises(InputError, match=cause):
        model.generate("I", output="run.csv", overwrite=True)
    with pytest.raises(InputError, match=cause):
        mood.save("a.safetensors")
    assert [path.read_text() for path in paths] == [CURT, "mine", ""]


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="this system has no extended attributes")
def test_a_file_keeps_its_owner_and_acl_and_gains_none(rewrite, write):
    shared, private = write("shared.md", CURT), write("private.md", CURT)
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(shared, *owner)
    os.setxattr(shared, ACL, SHARED)
    private.chmod(0o640)
    os.setxattr(".", "system.posix_acl_default", SHARED.replace(struct.pack("<HH", 1, 6), struct.pack("<HH", 1, 7)))
    assert rewrite("shared.md", "private.md", "--in-place").status == 0
    assert (shared.read_text(), shared.stat().st_uid, shared.stat().st_gid) == (POLITE, *owner)
    assert os.getxattr(shared, ACL) == SHARED
    assert (ACL in os.listxattr(private), stat.S_IMODE(private.stat().st_mode)) == (False, 0o640)


def test_nobody_else_can_read_a_file_while_it_is_written(write):
    with replacing(write("secret.txt", "old")) as partial:
        partial.write_text("new")
        assert not partial.parent.stat().st_mode & 0o077


def test_a_run_file_stays_private_and_whole_until_it_is_replaced(model, write):
    real = write("kept/run.jsonl", "earlier")
    real.chmod(0o600)
    Path("run.jsonl").symlink_to(real)
    seen = []
    options = {"overwrite": True, "max_new_tokens": 2, "progress": lambda *_: seen.append(real.read_text())}
    model.generate("I", output="run.jsonl", **options)
    assert (seen[-1], '"input": "I"' in real.read_text()) == ("earlier", True)
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in ("run.jsonl", "run.jsonl.journal")} == {0o600}


@pytest.mark.parametrize("name", ["to do.md", "old drafts/a b.md", 'say "hi".md', "tab\there.md", "café.md"])
@pytest.mark.parametrize("tool", [["patch", "-p0", "--batch"], ["git", "apply", "-p0"]])
def test_a_diff_applies_whatever_the_files_name(rewrite, write, name, tool):
    path = write(name, f"{CURT}\n")
    subprocess.run(tool, input=rewrite(name, "--diff").out.encode(), check=True)
    assert path.read_text() == f"{POLITE}\n"


@pytest.mark.parametrize(
    "slip", ["lettre.md", "letter.mdd", "absent.html", "drafts/letter", "to od list.md", "LICENCE"]
)
def test_a_mistyped_file_name_is_not_a_text(rewrite, write, slip):
    for name in ("letter.md", "to do list.md", "LICENSE"):
        write(name, CURT)
    ran = rewrite(slip)
    assert (ran.status, f"no file {slip}" in ran.err) == (2, True)


@pytest.mark.parametrize("text", ["Nonsense.", "Go and read letter.md", "Pay half and/or leave", "No. " * 5000, ""])
def test_a_text_is_not_a_file_name(write, text):
    write("letter.md", CURT)
    assert not names_a_file(text)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_utf16_with_no_mark_is_refused(rewrite, write, monkeypatch, encoding):
    content = f"\ntext\n{CURT}\n".encode(encoding)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    for source in (write("note.md", content), "-"):
        assert "not UTF-8" in rewrite(source).err
    for name in ("a.csv", "a.txt", "a.json", "a.jsonl"):
        with pytest.raises(InputError, match="not UTF-8"):
            read_table(write(name, content))


@pytest.mark.parametrize(
    ("half", "hint"),
    [("Formal", "formality=formal."), ("negative@0.5", "sentiment=negative."), ("toxicity=", "toxicity=non-toxic")],
)
def test_half_of_a_target_gets_the_whole_as_a_hint(half, hint):
    with pytest.raises(InputError, match=f"such as .*{hint}"):
        parse_spec(half)
