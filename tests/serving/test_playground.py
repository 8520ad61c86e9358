import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import servers, tiny

MARKUP = "<img src=x onerror=document.title='run'><b>bold</b>"


@pytest.fixture
def visit(service_for):
    """visit() opens the playground as a new visitor, in a browser that reaches only this server."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with servers.running(service_for("modernbert")) as address, sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        expect.set_options(timeout=30_000)

        def open_page():
            page = browser.new_context().new_page()
            page.goto(address)
            return page

        yield open_page
        browser.close()


def test_a_visitor_writes_rewrites_and_uploads(visit, write):
    page = visit()
    page.get_by_label("Prompt").fill(MARKUP)
    page.get_by_label("positive").check()
    page.get_by_role("button", name="Write", exact=True).click()
    for side in ("#steered", "#unsteered"):
        expect(page.locator(side)).to_contain_text(MARKUP)
        expect(page.locator(side)).not_to_contain_text("░")
        assert page.locator(f"{side} img, {side} b").count() == 0
    assert page.title() == "dlmsteer"
    assert (
        page.locator("#steered").inner_text().partition("</b>")[2]
        != page.locator("#unsteered").inner_text().partition("</b>")[2]
    )

    page.get_by_role("tab", name="Rewrite").click()
    page.get_by_label("Your text").fill(tiny.BAD[0])
    page.get_by_role("button", name="Rewrite it").click()
    expect(page.locator("#changes")).to_contain_text("awful")
    assert "awful" not in page.get_by_label("Result").input_value()
    assert page.get_by_label("Status").input_value().startswith(("reached:", "closer:"))

    page.get_by_role("tab", name="Cues").click()
    expect(page.locator("#cues")).to_contain_text("great")
    page.locator("input[type=file]").set_input_files(write("bad.csv", "<b>words</b>,other\na,b\n"))
    expect(page.locator(".toast-body")).to_contain_text("<b>words</b>")
    rows = "".join(f"{text},{label}\n" for text, label in [("so sad", "<i>gloomy</i>"), ("so happy", "merry")] * 30)
    page.reload()
    page.get_by_role("tab", name="Cues").click()
    page.locator("input[type=file]").set_input_files(write("mine.csv", "text,label\n" + rows))
    expect(page.get_by_label("<i>gloomy</i>")).to_be_checked()
    expect(page.locator("#cues")).to_contain_text("sad")

    other = visit()
    other.get_by_label("Attribute").click()
    expect(other.get_by_role("option")).to_contain_text(["mood", "toxicity"])
    expect(other.get_by_role("option")).to_have_count(2)
