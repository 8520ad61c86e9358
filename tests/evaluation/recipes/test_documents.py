from dlmsteer.evaluation.recipes.report import Heading, Prose, write_html


def test_samples_fit_a_phones_screen(browser, tmp_path):
    row = ["activation", "intermediate", "elementary", "The unquestionably long opening " * 3, "<b>its</b> end"]
    samples = Prose("Samples", ["Method", "Target", "Verdict", "Input", "Output"], [row])
    write_html([Heading(1, "Report"), samples], tmp_path / "report.html")
    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())
    box = page.get_by_text("<b>its</b> end").bounding_box()
    assert box["width"] > 300
    assert box["x"] + box["width"] <= 360
