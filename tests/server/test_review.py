"""Reviewing rewrites in a browser, at a desk's size and a phone's. The drafts and verdicts are scripted."""

import datetime
import json
import random
import re
import threading

import httpx
import openpyxl
import pytest
from playwright.sync_api import expect

from dlmsteer.server.service import Catalogue, Service
from dlmsteer.text.words import word_changes
from tests import servers
from tests.tasks.rewrite.scripted import Scripted

PLAN, LOGO, HOPELESS, FINE = "Your plan is rubbish.", "The logo is awful.", "Your tone is awful.", "We open at noon."
NEW_PLAN, NEW_LOGO, OTHER_PLAN = "Your plan is not ready.", "The logo is not right.", "Your plan is a start."
LETTER = f"Hi Tom, 🙂\n\n{PLAN}\n\n{LOGO}\n\n{FINE}"


class Drafter(Scripted):
    """It drafts by the source, and waits while that is `held`."""

    def __init__(self):
        super().__init__()
        self.requests, self.held, self.go = [], None, threading.Event()

    def __call__(self, body):
        messages = (request := json.loads(body))["messages"]
        if not messages[0]["content"].startswith("You are an editor"):
            return super().__call__(body)
        self.requests.append(request)
        source = next((each for each in (PLAN, LOGO) if each in messages[-1]["content"]), HOPELESS)
        if source == self.held:
            self.go.wait(30)
        plan = OTHER_PLAN if request["temperature"] else NEW_PLAN
        return self._reply({PLAN: plan, LOGO: NEW_LOGO}.get(source, HOPELESS), [])


@pytest.fixture
def drafter():
    with servers.serving(scripted := Drafter()) as address:
        scripted.name = f"scripted@{address}"
        yield scripted


@pytest.fixture
def service(model, drafter):
    return Service(model, Catalogue({}), helpers={"drafter": drafter.name, "reader": drafter.name})


@pytest.fixture(params=[(1200, 800), (320, 640)], ids=["desk", "phone"])
def page(request, open_page, service, drafter):
    with servers.running(service) as address:
        page = open_page(address, request.param)
        page.get_by_label("Style in words").fill("kind")
        yield page
        drafter.go.set()
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param[0]


at_a_desk = pytest.mark.parametrize("page", [(1200, 800)], ids=["desk"], indirect=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def rewrite(page, text):
    page.get_by_label("Your text").fill(text)
    button(page, "Rewrite it").click()


def rewrite_table(page, texts):
    page.get_by_role("tab", name="Table").click()
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    file = {"name": "notes.jsonl", "mimeType": "text/plain", "buffer": content}
    page.get_by_label("A table of texts to rewrite").set_input_files(file)
    button(page, f"Rewrite {len(texts)} rows").click()


def downloaded(page):
    with page.expect_download() as download:
        button(page, "Download as reviewed").click()
    return [json.loads(line) for line in download.value.path().read_text().splitlines()]


def until_idle(page):
    expect(page.get_by_role("progressbar")).to_be_hidden()


def test_each_change_is_accepted_refused_edited_or_drawn_again(page, drafter):
    drafter.log_odds = 0.3  # each change passes, but not the two together
    rewrite(page, LETTER)
    result, cards = page.get_by_label("Result"), page.locator("#parts .card")
    plan, logo = cards.nth(-3), cards.nth(-2)

    def expect_result(first, second):
        expect(result).to_have_value(LETTER.replace(PLAN, first).replace(LOGO, second))

    expect_result(NEW_PLAN, NEW_LOGO)
    expect(page.locator("#text-summary")).to_have_text("2 changes, 1 flagged for review")
    expect(page.locator("#parts")).to_contain_text("among so many, one may well be wrong")
    expect(page.locator("#text-summary")).to_be_in_viewport()
    expect(plan.locator("del")).to_have_text("rubbish")
    expect(plan).to_contain_text("The rewrite passed every check. Written by scripted.")
    button(logo, "Refuse").click()
    expect_result(NEW_PLAN, LOGO)
    button(logo, "Accept").click()
    expect(button(logo, "Accept")).to_have_attribute("aria-pressed", "true")
    expect_result(NEW_PLAN, NEW_LOGO)

    earlier = {each["seed"] for each in drafter.requests}
    drafter.requests.clear()
    button(plan, "Draw again").click()
    expect_result(OTHER_PLAN, NEW_LOGO)
    assert [(each["temperature"], each["seed"] in earlier) for each in drafter.requests] == [(0.7, False)]
    button(logo, "Draw again").click()
    expect(page.get_by_role("alert")).to_contain_text("gave the same text")

    button(logo, "Edit").click()
    page.get_by_label("Your wording").fill("The <b>logo</b> may grow on me.")
    button(logo, "Done").click()
    page.reload()
    expect(page.get_by_label("Your text")).to_have_value(LETTER)
    expect(logo).to_contain_text("The <b>logo</b> may grow on me.")
    expect_result(OTHER_PLAN, "The <b>logo</b> may grow on me.")
    button(page, "Copy").click()
    expect(page.get_by_role("alert")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == result.input_value()


def test_the_whole_result_is_edited_and_stays_until_a_question_is_answered(page):
    rewrite(page, LETTER)
    result, logo = page.get_by_label("Result"), page.locator("#parts .card").nth(-2)
    expect(result).to_have_value(re.compile(NEW_LOGO))
    result.fill(mine := result.input_value().replace("Tom", "Thomas"))
    result.fill(mine := f"{mine}\nMei")
    result.fill(mine := mine.replace(f"{NEW_PLAN}\n\n", ""))
    button(logo, "Refuse").click()
    expect(result).to_have_value(mine.replace(NEW_LOGO, LOGO))
    page.get_by_label("Your text").fill(PLAN)
    button(page, "Rewrite it").click()  # the question is dismissed
    until_idle(page)
    expect(result).to_have_value(mine.replace(NEW_LOGO, LOGO))
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Rewrite it").click()
    expect(result).to_have_value(NEW_PLAN)
    button(page, "Rewrite it again").click()
    expect(result).to_have_value(OTHER_PLAN)
    button(page, "Undo").click(click_count=2)
    expect(result).to_have_value(mine.replace(NEW_LOGO, LOGO))


@at_a_desk
def test_neither_a_draw_nor_copy_disturbs_typing(page, drafter):
    rewrite(page, PLAN)
    result = page.get_by_label("Result")
    expect(result).to_have_value(NEW_PLAN)
    drafter.held = PLAN
    button(page, "Draw again").click()
    button(page, "Edit").click()
    page.get_by_label("Your wording").fill("Let us")
    drafter.go.set()
    until_idle(page)
    page.keyboard.type(" talk.")
    expect(page.get_by_label("Your wording")).to_have_value("Let us talk.")
    button(page, "Done").click()
    button(page, "Accept").click()
    for _ in range(2):
        button(page, "Copy").click()
        expect(page.get_by_role("alert")).to_have_text("Copied.")
        page.keyboard.press("x")
        expect(result).to_have_value("Let us talk.")
        button(page, "Close").click()
        page.evaluate("delete Navigator.prototype.clipboard")  # as on a page that is served over plain HTTP
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Use the draft").click()
    expect(result).to_have_value(OTHER_PLAN)
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    asked.value.dismiss()


class Visitor:
    """Acts at random on one tab, and knows each word that it has typed and not agreed to lose."""

    def __init__(self, page, tab, seed):
        self.page = page
        self.tab = page.locator(tab)
        self.random = random.Random(seed)
        self.words = set()
        self.has_agreed = False
        page.on("dialog", self.answer)

    def answer(self, dialog):
        self.has_agreed = dialog.type == "confirm" and self.random.random() < 0.5
        dialog.accept() if self.has_agreed or dialog.type == "beforeunload" else dialog.dismiss()

    def press(self, *names):
        buttons = self.tab.get_by_role("button", name=re.compile(f"^({'|'.join(names)})$")).all()
        if buttons:
            self.random.choice(buttons).click()

    def type_word(self):
        boxes = self.tab.get_by_label(re.compile("^(Your wording|Result)$")).all()
        box = self.random.choice(boxes)
        word = f"zq{self.random.randrange(10**6):06}"
        box.press(self.random.choice(["Control+Home", "Control+End"]))
        self.page.keyboard.insert_text(f" {word} ")
        self.words.add(word)

    def edit(self):
        self.press("Edit")
        self.type_word()
        if self.random.random() < 0.7:
            self.press("Done")

    def change_settings(self):
        self.page.get_by_label("Style in words").fill(self.random.choice(["kind", "gentle"]))

    def act(self):
        actions = [
            *[self.edit] * 3,
            lambda: self.press("Accept"),
            lambda: self.press("Refuse", "Keep the original", "Use the draft"),
            lambda: self.press("Draw again"),
            lambda: self.press("Rewrite .*"),
            self.change_settings,
            self.page.reload,
        ]
        self.has_agreed = False
        self.random.choice(actions)()
        expect(self.tab).to_be_visible()
        until_idle(self.page)

    def shown(self):
        """Return the typed words on the cards, which must be those of the result."""
        read = "(nodes) => nodes.map((each) => each.value ?? each.textContent).join()"
        places = (".card p:not([hidden]), .card textarea, .between", "#result")
        cards, result = (set(re.findall(r"zq\d+", self.tab.locator(each).evaluate_all(read))) for each in places)
        assert cards == result or not self.tab.locator("#result").count()
        return cards


@at_a_desk
@pytest.mark.parametrize(("tab", "seed"), [("#text-tab", 0), ("#text-tab", 1), ("#table-tab", 2)])
def test_no_typed_word_is_lost_without_a_question_and_undo_brings_it_back(page, tab, seed):
    if tab == "#text-tab":
        rewrite(page, f"{PLAN}\n\n{HOPELESS}\n\n{LOGO}")
    else:
        rewrite_table(page, [f"{PLAN}\n\n{LOGO}", HOPELESS])
    until_idle(page)
    visitor = Visitor(page, tab, seed)
    for _ in range(30):
        visitor.act()
        if visitor.has_agreed:
            button(page, "Undo").click()
            assert visitor.shown() == visitor.words
            button(page, "Redo").click()
            visitor.words &= visitor.shown()
        assert visitor.shown() == visitor.words
    if tab == "#table-tab":
        assert set(re.findall(r"zq\d+", str(downloaded(page)))) == visitor.words


def test_a_flagged_row_that_arrives_moves_nothing_and_half_a_review_is_mixed(page, drafter):
    drafter.held = HOPELESS
    rewrite_table(page, [HOPELESS, f"{PLAN}\n\n{LOGO}"])
    accept = button(page, "Accept").first
    accept.click()
    place = accept.bounding_box()
    drafter.go.set()
    expect(page.locator("#rows h3")).to_have_text(["Row 2", "Row 1"])
    until_idle(page)
    assert accept.bounding_box() == place
    button(page, "Keep the original").click()
    page.get_by_label("Style in words").fill("gentle")
    assert [row["review"] for row in downloaded(page)] == ["refused", "mixed"]


def test_work_shows_runs_once_and_ends_on_stop_or_a_reload(page, drafter, service):
    drafter.held = PLAN
    page.get_by_label("Your text").fill(PLAN)
    for end in (button(page, "Stop").click, page.reload):
        drafter.requests.clear()
        button(page, "Rewrite it").dblclick()
        servers.until(lambda: drafter.requests)
        expect(page.get_by_role("progressbar")).to_be_in_viewport()
        expect(page.locator("#clock")).to_have_text(re.compile("^[1-9]"))
        assert (service.load, len(drafter.requests)) == (1, 1)
        end()
        servers.until(lambda: service.load == 0)
        expect(page.get_by_role("progressbar")).to_be_hidden()
        expect(page.get_by_label("Your text")).to_have_value(PLAN)


def test_a_table_is_stopped_goes_on_shows_flagged_rows_first_and_is_downloaded(page, drafter, tmp_path):
    book, day = openpyxl.Workbook(), datetime.datetime(2026, 3, 1)
    book.active.append(["zip", "day", "text", "output"])
    for number, text in enumerate([FINE, PLAN, HOPELESS, LOGO, None, HOPELESS], 2):
        book.active.append([2130 + number, day, text, "theirs"])
        book.active.cell(number, 1).number_format = "00000"
    book.save(tmp_path / "replies.xlsx")
    drafter.held = LOGO
    page.get_by_role("tab", name="Table").click()
    page.get_by_label("A table of texts to rewrite").set_input_files(tmp_path / "replies.xlsx")
    button(page, "Rewrite 6 rows").click()
    expect(page.get_by_role("status")).to_have_text("Rewriting: 5 of 6 done")
    expect(page.get_by_role("progressbar")).to_have_js_property("value", 5)
    button(page, "Stop").click()
    page.reload()
    drafter.go.set()
    button(page, "Go on with 1 row").click()
    expect(page.locator("#table-summary")).to_have_text("6 of 6 rows done, 3 flagged for review")
    button(page, "Put flagged rows first").click()
    expect(page.locator("#rows h3")).to_have_text([f"Row {number}" for number in (3, 5, 6, 1, 2, 4)])
    rows = page.locator("#rows article")
    expect(rows.first).to_contain_text("No rewrite passed the checks")
    button(rows.first, "Edit").click()
    page.get_by_label("Your wording").fill("=Your tone is sharp.")
    button(rows.nth(4), "Accept").click()
    button(rows.nth(5), "Refuse").click()
    expect(page.locator("#table-summary")).to_contain_text("2 flagged")

    with page.expect_download() as download:
        button(page, "Download as reviewed").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    sheet = openpyxl.load_workbook(path).active
    header, *cells = sheet.values
    assert path.name == "replies-reviewed.xlsx"
    assert header == ("zip", "day", "text", "input_output", "output", "review", "needs_review", "review_reason")
    assert [row[4:7] for row in cells] == [
        (FINE, "not reviewed", False),
        (NEW_PLAN, "accepted", False),
        ("=Your tone is sharp.", "edited", False),
        (LOGO, "refused", False),
        (None, "not rewritten", True),
        (HOPELESS, "not reviewed", True),
    ]
    assert (cells[0][:2], sheet["A2"].number_format, sheet["E4"].data_type) == ((2132, day), "00000", "s")


def test_a_documents_parts_join_to_give_it_back_and_one_is_drawn_alone(service):
    source = f"# Notes 🙂\r\n\r\n```\r\n{PLAN}\r\n```\r\n\r\n> {PLAN}\r\n\r\n- {LOGO}\r\n"
    with servers.running(service) as address:

        def review_of(**body):
            reply = httpx.post(f"{address}/playground/rewrite", json=body | {"target": {"style": "kind"}}, timeout=60)
            return json.loads(reply.text.splitlines()[-1])["answer"]

        parts = review_of(text=source)["parts"]
        first = next(each for each in parts if each["changes"])
        drawn = review_of(text=first["source"], again=True)["parts"]
    expected = source.replace(f"> {PLAN}", f"> {NEW_PLAN}").replace(LOGO, NEW_LOGO)
    assert ["".join(each[side] for each in parts) for side in ("source", "text")] == [source, expected]
    assert [each["text"] for each in drawn] == [OTHER_PLAN]


def test_a_rewrite_adds_no_space_inside_tags(model):
    scripted = Scripted()
    scripted.drafts = ["{A} Your plan is not ready. {B}"]
    with servers.serving(scripted) as endpoint:
        helpers = dict.fromkeys(["drafter", "reader"], f"scripted@{endpoint}")
        with servers.running(Service(model, Catalogue({}), helpers=helpers)) as address:
            body = {"text": f"<em>{PLAN}</em>", "target": {"style": "kind"}}
            reply = httpx.post(f"{address}/playground/rewrite", json=body, timeout=60)
    parts = json.loads(reply.text.splitlines()[-1])["answer"]["parts"]
    assert "".join(each["text"] for each in parts) == f"<em>{NEW_PLAN}</em>"


@pytest.mark.parametrize("after", ["It is\n  good, I say.", "It is\n  truly bad, I say.", "It is\n  I say."])
def test_a_diff_keeps_the_line_break_before_a_change(after):
    stretches = list(word_changes("One.\nIt is\n  bad, I say.", after))
    assert "It is\n  " in "".join(text for text, kind in stretches if kind != "removed")
