"""`rewrite FILE...`, `check FILE...` and `/v1/check`, with a scripted drafter and reader."""

import json
import stat
import subprocess
from pathlib import Path

import httpx
import pytest

from dlmsteer.server.service import Catalogue, Service
from tests import servers

RUDE, KIND = "Your plan for the new garden is rubbish.", "Your plan for the new garden has flaws."
PAGE = f"\ufeff# Notes\r\n\r\n```\r\nrubbish()\r\n```\r\n\r\n- {RUDE}\r\n\r\nAll else is well."


@pytest.fixture
def run(cli, chat, checkpoint, write):
    chat.drafts = [KIND]
    write("page.md", PAGE)
    helpers = {"rewrite": ["--drafter", chat.name], "check": []}
    return lambda command, *more: cli(
        command, *more, "--style", "kind", *helpers[command], "--reader", chat.name, "--model", checkpoint()
    )


def test_a_document_is_rewritten_in_place_and_keeps_its_bytes_and_mode(run):
    Path("page.md").chmod(0o640)
    Path("link.md").symlink_to("page.md")
    assert "link.md: reached" in run("rewrite", "link.md", "--in-place").err
    assert Path("page.md").read_bytes() == PAGE.replace(RUDE, KIND).encode()
    assert (stat.S_IMODE(Path("page.md").stat().st_mode), Path("link.md").is_symlink()) == (0o640, True)


def test_a_diff_changes_nothing_and_can_be_applied(run, write):
    write("plain.txt", RUDE)
    ran = run("rewrite", "page.md", "plain.txt", "--diff")
    assert Path("plain.txt").read_text() == RUDE
    subprocess.run(["git", "apply", "-p0", "--include=plain.txt"], input=ran.out.encode(), check=True)
    assert Path("plain.txt").read_text() == KIND


def test_an_output_replaces_no_file_unasked(run, write):
    write("out.md", "mine")
    assert (run("rewrite", "page.md", "-o", "out.md").status, Path("out.md").read_text()) == (2, "mine")
    assert run("rewrite", "page.md", "-o", "out.md", "--overwrite").status == 0
    assert KIND in Path("out.md").read_text()


@pytest.mark.parametrize("command", ["rewrite", "check"])
def test_a_format_that_cannot_be_read_is_refused_by_name(run, write, command):
    ran = run(command, write("page.rst", RUDE))
    assert (ran.status, ".rst file" in ran.err) == (2, True)


def test_what_cannot_be_read_is_never_on_target(run, rewrite, write):
    text = f"All is well.\n\n```\n{RUDE} It really is, you know.\n"
    assert "cannot be read" in run("check", write("hidden.md", text)).out
    assert (rewrite(text, format="markdown").rewrite_status, rewrite(text, format="markdown").needs_review) == (
        "kept",
        True,
    )


def test_the_linter_names_line_and_column_and_then_uses_its_cache(run, chat):
    ran = run("check", "page.md")
    assert (ran.status, ran.out) == (1, "page.md:7:3: The text is not clearly kind.\n")
    assert run("check", "page.md", "--threshold", 0).status == 0
    chat.status = lambda last: 404
    assert json.loads(run("check", "page.md", "--json").out)[0]["text"] == RUDE
    assert run("check", "page.md", "--no-cache").status == 2


def test_a_comment_turns_the_linter_off(run, write):
    assert (
        run("check", write("off.md", f"<!-- dlmsteer off -->\n\n{RUDE}\n\n<!-- dlmsteer on -->\n\n{KIND}")).status == 0
    )


def test_rewrites_made_elsewhere_are_checked_against_their_sources(run, write):
    write("theirs.csv", f"Before,Rewrite\n{RUDE},{KIND}\nSend 4 cups.,Please send the cups.\n")
    assert run("check", "theirs.csv", "--source-column", "before").out == "theirs.csv:2:1: The text loses '4'.\n"


def test_the_server_checks_and_flags(model, chat):
    service = Service(model, Catalogue({}), helpers={"drafter": chat.name, "reader": chat.name})
    chat.drafts = [RUDE]
    with servers.running(service, playground=False) as address:
        checked = httpx.post(f"{address}/v1/check", json={"text": [KIND, RUDE], "style": "kind"}, timeout=60).json()
        rewritten = httpx.post(f"{address}/v1/rewrite", json={"text": RUDE, "style": "kind"}, timeout=60).json()
    assert [each["needs_review"] for each in checked["data"]] == [False, True]
    assert (rewritten["needs_review"], "changes nothing" in rewritten["review_reason"]) == (True, True)
