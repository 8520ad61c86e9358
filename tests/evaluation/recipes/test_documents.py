from dlmsteer.evaluation.recipes.report import html_page, sample_paragraph


def test_samples_fit_a_phones_screen(browser, tmp_path):
    texts = {"input": "The unquestionably long opening " * 3, "output": "<b>its</b> end"}
    sample = sample_paragraph("activation", {"target": "intermediate", "verdict": "elementary", **texts})
    (tmp_path / "report.html").write_text(html_page("Report", [sample]), encoding="utf-8")
    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())
    box = page.get_by_text("<b>its</b> end").bounding_box()
    assert box["width"] > 300
    assert box["x"] + box["width"] <= 360
