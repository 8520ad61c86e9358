"""The playground's targets, uploads and other tabs, in a browser. test_review.py has the review."""

import socket
import threading
from urllib.parse import urlsplit

import pytest
import xlsxwriter
from playwright.sync_api import expect

import dlmsteer
from dlmsteer.server.playground.actions import EXAMPLES, SOURCE
from dlmsteer.server.service import Catalogue, Service
from tests import servers, tiny

MARKUP = "<img src=x onerror=document.title='run'><b>bold</b> ${1+1} {{value}}"
MOODS = [("so sad", "<i>gloomy</i>"), ("so happy", "merry")] * 30


@pytest.fixture(scope="module")
def address(service_for):
    with servers.running(service_for("modernbert")) as address:
        yield address


@pytest.fixture
def page(open_page, address):
    return open_page(address)


def csv(header, rows):
    return "".join(",".join(cells) + "\n" for cells in [header, *rows])


def box(page, label):
    return page.get_by_label(label, exact=True)


def upload(page, path):
    expect(box(page, "Attribute")).to_be_enabled()
    if not box(page, "Preset").is_visible():
        page.get_by_text("your own attribute").click()
    page.get_by_label("texts and labels").set_input_files(path)


def rewrite(page, text):
    box(page, "Your text").fill(text)
    page.get_by_role("button", name="Rewrite it").click()


def write_from(page, prompt):
    page.get_by_role("tab", name="Generate").click()
    box(page, "Prompt").fill(prompt)
    page.get_by_role("button", name="Write", exact=True).click()


def test_it_opens_on_a_comparison_whose_steps_replay(open_page, service_for):
    service = service_for("modernbert")
    comparison = service.model.compare(SOURCE, steer=service.catalogue["mood"])
    with servers.running(service) as address:
        page = open_page(address, tab=None)
        expect(page.locator("#about")).to_contain_text("diffusion")
        expect(page.locator("#compared dt")).to_have_text(["unsteered", "positive", "negative"])
        expect(page.locator("#compared dd")).to_have_text([SOURCE + result.text for result in comparison.values()])
        expect(page.locator("#compare-note")).to_contain_text(f"Continued by {service.name}.")
        assert page.locator("#compared mark").count() > 0
        masks = []
        for step in "012":
            page.get_by_label("Replay the unmasking").fill(step)
            masks.append(page.locator("#steps").inner_text().count("░"))
        assert [masks[0] - count for count in masks] == [0, 3, 6]

        box(page, "Attribute").select_option("toxicity")
        markup = "<img src=x onerror=alert(1)><b>bold</b>"  # short, since the tiny model's window holds a preface too
        page.get_by_label("One text").fill(markup)
        page.get_by_role("button", name="Compare the classes").click()
        expect(page.locator("#compared dt")).to_have_text(["unsteered", "non-toxic"])
        expect(page.locator("#compared dd").first).to_contain_text(markup)
        assert page.locator("#compare-tab img, #compare-tab b").count() == 0


def test_it_opens_on_an_example_and_a_text_of_ones_own_stays(page):
    expect(box(page, "Your text")).to_have_value(EXAMPLES["positive"])
    box(page, "Attribute").select_option("toxicity")
    expect(box(page, "Your text")).to_have_value(EXAMPLES["non-toxic"])
    rewrite(page, " ")
    expect(page.get_by_role("alert")).to_have_text("Type or paste a text first.")
    rewrite(page, tiny.BAD[0])
    expect(page.locator("#parts")).to_contain_text("No rewrite passed the checks")  # a random model's draft is refused
    box(page, "Attribute").select_option("mood")
    expect(box(page, "Toward")).to_have_value("positive")
    expect(box(page, "Your text")).to_have_value(tiny.BAD[0])
    expect(page.locator("#text-origin")).to_have_text(
        "Target: non-toxic (toxicity). The input or a setting has changed."
    )
    box(page, "Toward").select_option("negative")
    page.get_by_role("tab", name="Cues").click()
    expect(page.locator("#cues")).to_contain_text("awful")


def test_a_style_replaces_the_suggested_class_and_joins_a_chosen_one(page):
    aim = page.locator("#text-tab .aim")
    expect(aim).to_have_text("Target: positive (mood)")
    box(page, "Style in words").fill("curt")
    expect(aim).to_have_text("Target: “curt”")
    with page.expect_request("**/rewrite") as sent:
        rewrite(page, "The lift is broken.")
    assert sent.value.post_data_json["target"] == {"style": "curt", "preset": "default"}
    box(page, "Style in words").fill("")
    box(page, "Toward").select_option("negative")
    box(page, "Style in words").fill("curt")
    expect(aim).to_have_text("Target: negative (mood) and “curt”")


def test_no_tab_scrolls_sideways_on_a_small_phone(open_page, address):
    page = open_page(address, (320, 568))
    rewrite(page, tiny.BAD[0])
    expect(box(page, "Result")).to_be_visible()
    for tab in page.get_by_role("tab").all():
        tab.click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_workbook_opens_on_its_active_sheet_and_another_can_be_picked(page, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "year.xlsx") as book:
        book.add_worksheet("Overview").write_column(0, 0, ["Category", "All is well."])
        march = book.add_worksheet("March")
        march.write_column(0, 0, ["Remark", "Too slow.", "Too loud.", "Too cold."])
        march.activate()
    page.get_by_role("tab", name="Table").click()
    page.get_by_label("A table of texts to rewrite").set_input_files(tmp_path / "year.xlsx")
    sheet = box(page.locator("#table-tab"), "Sheet")
    expect(sheet).to_have_value("March")
    expect(page.locator("#table-name")).to_have_text("year.xlsx, 3 rows")
    page.reload()
    sheet.select_option("Overview")
    expect(page.locator("#table-name")).to_have_text("year.xlsx, 1 row")
    expect(box(page, "Column to rewrite")).to_have_value("Category")


def test_too_few_rows_get_the_warning_that_fit_gives(page, write):
    upload(page, write("few.csv", csv(["text", "label"], MOODS[:6])))
    expect(page.get_by_role("alert")).to_contain_text("The class 'merry' has too few cues")


def test_a_review_stays_when_its_attribute_is_sent_again_after_a_restart(open_page, service_for, mood, tmp_path):
    mood.save(tmp_path / "mood.safetensors")
    with servers.running(service_for("modernbert")) as address:
        page = open_page(address)
        upload(page, tmp_path / "mood.safetensors")
        rewrite(page, tiny.BAD[0])
        box(page, "Result").fill("My own words.")
    with servers.running(service_for("modernbert"), port=urlsplit(address).port):
        upload(page, tmp_path / "mood.safetensors")
        expect(page.get_by_role("alert")).to_contain_text("Loaded mood.safetensors")
        expect(box(page, "Result")).to_have_value("My own words.")
        expect(page.locator("#text-origin")).to_have_text("Target: good (mood.safetensors).")


def test_cues_are_whole_words_that_the_tokenizer_would_split(model):
    attribute = dlmsteer.fit({"odd": ["so Zymurgical, 42"] * 20, "plain": ["so great"] * 20}, model, min_docs=1)
    assert " Zymurgical" not in [each["token"] for each in attribute.describe()["classes"]["odd"]["top"]]
    assert attribute.typical_words("odd") == ["zymurgical"]


def test_a_target_with_no_scores_offers_no_strength_and_no_words(open_page, model):
    with servers.running(Service(model, Catalogue.load(["grade"], model))) as address:
        page = open_page(address)
        page.get_by_text("your own attribute").click()
        expect(box(page, "Preset")).to_be_visible()
        expect(page.get_by_label("Strength")).to_be_hidden()
        page.get_by_role("tab", name="Cues").click()
        expect(page.locator("#cues-about")).to_have_text("This target has no list of words.")


def test_writing_shows_text_as_text_and_steers_one_side(page, model, monkeypatch):
    calls, stream = [], model.stream
    page.get_by_text("your own attribute").click()
    monkeypatch.setattr(model, "stream", lambda *a, **k: calls.append((k["preset"], k["style"])) or stream(*a, **k))
    box(page, "Preset").select_option("fast")
    box(page, "Style in words").fill("cheery")
    box(page, "Attribute").select_option("mood")
    write_from(page, MARKUP)
    for side in ("#steered", "#unsteered"):
        expect(page.locator(side)).to_contain_text(MARKUP)
        expect(page.locator(side)).not_to_contain_text("░")
        assert page.locator(f"{side} img, {side} b").count() == 0
    assert (page.title(), calls) == ("dlmsteer", [("fast", "cheery"), ("fast", None)])
    assert page.locator("#steered mark").count() > page.locator("#unsteered mark").count()


def test_loading_shows_and_holds_up_nobody_else(page, open_page, address, model, monkeypatch):
    go, stream = threading.Event(), model.stream
    box(page, "Your text").wait_for()
    monkeypatch.setattr(model, "stream", lambda *a, **k: go.wait(30) and stream(*a, **k))
    rewrite(page, tiny.BAD[0])
    expect(page.get_by_role("status")).to_contain_text("Loading the models")
    expect(box(open_page(address), "Your text")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("Loading the models")
    go.set()
    expect(box(page, "Result")).to_be_visible()


def test_columns_are_picked_and_an_id_is_no_label(page, write):
    rows = [(*cells, f"T-{number}") for number, cells in enumerate([*MOODS, *[("so what", "")] * 7])]
    upload(page, write("mine.csv", csv(["<b>words</b>", "feeling", "ticket"], rows)))
    expect(notes := page.get_by_role("alert")).to_contain_text("Pick the column")
    box(page, "Texts").select_option("<b>words</b>")
    box(page, "Labels").select_option("ticket")
    expect(notes).to_contain_text("ticket has 67 different values in 67 rows")
    box(page, "Labels").select_option("feeling")
    expect(notes).to_contain_text("Used 60 of the 67 rows of mine.csv: 30 <i>gloomy</i>, 30 merry.")
    expect(notes).to_contain_text("Skipped 7 of the rows of mine.csv, which have no feeling.")
    expect(box(page, "Toward")).to_have_value("<i>gloomy</i>")


def test_a_refused_upload_is_told_in_view_and_changes_nothing(open_page, address, write, tmp_path, mood):
    page, other = open_page(address, (390, 720)), open_page(address)
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        for number, cells in enumerate([("Text", "Label"), *MOODS]):
            sheet.write_row(number, 0, cells)
    upload(page, tmp_path / "book.xlsx")
    expect(notes := page.get_by_role("alert")).to_contain_text("Used 60 of the 60 rows of book.xlsx")
    box(page, "Toward").select_option("merry")
    for name, content, message in [
        ("plain.csv", "text\nso sad\n", "plain.csv has only one column. Add another, with the labels."),
        ("same.csv", csv(["text", "label"], [("so sad", "a")] * 3), "The corpus has only one class, 'a'."),
        ("big.csv", "a" * 5_000_001, "big.csv is over the limit of 5 MB."),
    ]:
        upload(page, write(name, content))
        expect(notes).to_have_text(message)
        expect(notes).to_be_in_viewport()
        expect(box(page, "Toward")).to_have_value("merry")
    mood.save(tmp_path / "mood.safetensors")
    upload(page, tmp_path / "mood.safetensors")
    expect(notes).to_contain_text("Loaded mood.safetensors")
    expect(box(page, "Toward")).to_contain_text("good")
    other.reload()
    expect(box(other, "Attribute").locator("option")).to_have_text(
        ["mood", "toxicity", "none: only the style in words"]
    )


def test_an_upload_outlasts_a_reload_and_a_restart_erases_no_text(open_page, write, service_for, caplog):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with servers.running(service_for("modernbert"), port=port) as address:
        upload(page := open_page(address), write("mine.csv", csv(["text", "label"], MOODS)))
        box(page, "Toward").select_option("merry")
        page.reload()
        rewrite(page, "so sad")
        expect(box(page, "Result")).to_be_visible()
    assert not [each for each in caplog.records if each.exc_info]
    rewrite(page, "so very sad")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    with servers.running(service_for("modernbert"), port=port):
        page.get_by_role("button", name="Rewrite it").click()
        expect(page.get_by_role("alert")).to_contain_text("Upload it again")
        expect(box(page, "Your text")).to_have_value("so very sad")


def test_the_page_works_behind_a_key(browser, service_for):
    credentials = {"username": "anyone", "password": "sesame"}
    with (
        servers.running(service_for("modernbert"), api_key="sesame") as address,
        browser.new_context(http_credentials=credentials) as context,
    ):
        (page := context.new_page()).goto(address)
        page.get_by_role("tab", name="Rewrite").click()
        rewrite(page, tiny.BAD[0])
        expect(box(page, "Result")).to_be_visible()
