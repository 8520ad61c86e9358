"""Draft, check, choose, with a scripted drafter and reader."""

import json
from pathlib import Path

import pytest

import dlmsteer
from dlmsteer import InputError
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.checking import Assessment
from dlmsteer.tasks.rewrite.checks import REACHED, Verdict
from dlmsteer.tasks.rewrite.loop import Candidate

CURT = "We won't send the 3 lamps to Oslo before the end of the month. Your plan is rubbish."
KIND = "We won't send the 3 lamps to Oslo before the end of the month. Your plan has flaws."


@pytest.mark.parametrize(
    ("draft", "verdict"),
    [
        (KIND, "chosen"),
        (f"Dear Client,\n\n{KIND}\n\nYours,\n[Your Name]", "chosen"),
        (KIND.replace("3 ", ""), "loses '3'"),
        (KIND.replace("flaws", "brass"), "may change what the source says"),
        (KIND.replace("the end", "the the end"), "does not read well, or answers the text instead of rewriting it"),
        (f"Sorry. {CURT}", "is not clearly kind"),
        (CURT, "changes nothing"),
    ],
)
def test_a_draft_is_used_only_if_it_passes(rewrite, draft, verdict):
    result = rewrite(CURT, draft)
    assert result.attempts[0].verdict == verdict
    if verdict == "chosen":
        assert (result.text, result.rewrite_status, result.needs_review) == (KIND, "reached", False)
    else:
        assert (result.text, result.needs_review, verdict in result.review_reason) == (CURT, True, True)


def test_a_failed_draft_is_tried_again_with_its_reason(rewrite, chat):
    lossy = KIND.replace("3 ", "")
    assert rewrite(CURT, lossy, KIND).text == KIND
    assert ["loses '3'" in messages[-1]["content"] for messages in chat.asked] == [False, True]


def test_a_passage_is_rewritten_beside_what_became_of_the_one_before(rewrite, chat):
    first, again, second = "I am so sorry, the van is late.", "I am so sorry, the box is wet.", "The box is wet."
    result = rewrite("The van is late, rubbish.\n\nThe box is wet, rubbish.", first, again, second)
    assert (result.text, chat.asked[1][-2]["content"]) == (f"{first}\n\n{second}", first)
    assert "says 'am so sorry' again" in chat.asked[2][-1]["content"]


def test_changes_that_each_pass_may_need_review_together(rewrite):
    def fairly_sure(sources, texts):
        return [0.52 if source else 1 for source in sources]

    drafts = ["The van is late.", "The box is wet.", "The lid is off."]
    result = rewrite("\n\n".join(f"{draft[:-1]}, rubbish." for draft in drafts), *drafts, checks=[fairly_sure])
    assert [each.status for each in result.passages] == ["reached"] * 3
    assert (result.rewrite_status, "among so many" in result.review_reason) == ("closer", True)


def test_the_chance_of_use_is_higher_than_that_of_passing_every_check_unless_one_refuses():
    def chance(meaning):
        return Candidate([], "draft", assessment=Assessment(Verdict(0.8), Verdict(meaning))).verdict.probability

    assert chance(0.8) > REACHED > chance(0.7) > chance(0.3) > 0.8 * 0.3 > chance(0) == 0


def test_at_equal_verdicts_a_chat_models_draft_is_likelier_than_the_editors(rewrite):
    def fairly_sure(sources, texts):
        return [0.7] * len(texts)

    [attempt] = rewrite(CURT, KIND, checks=[fairly_sure], preset="fast").attempts
    by_editor = Candidate([], "draft", assessment=Assessment(user=Verdict(0.7)))
    assert attempt.chance > by_editor.verdict.probability + 0.05


def test_nothing_more_is_spent_on_what_is_fine(rewrite, chat):
    assert (rewrite(KIND).rewrite_status, chat.asked) == ("already", [])
    rewrite(CURT, KIND, preset="fast")
    assert len(chat.asked) == 1


def test_abuse_with_no_point_is_flagged_and_given_none(rewrite, chat):
    result = rewrite("Utter rubbish, you.", prompts.POINTLESS, "I see this differently.")
    assert (result.text, result.rewrite_status, len(chat.asked)) == (result.input, "kept", 1)
    assert "no point to keep" in result.review_reason


def test_each_of_several_targets_keeps_its_own_check(rewrite):
    hard = "Institutional considerations necessitate comprehensively reorganising administrative responsibilities."
    result = rewrite(hard, hard.replace("necessitate", "require"), steer="grade=5")
    assert (result.rewrite_status, "is too hard" in result.review_reason) == ("kept", True)
    assert rewrite("It is rubbish.", "It is rubbish, I say.", steer="grade=5").needs_review
    assert rewrite("She led the International Federation of Universities.", steer="grade=5").needs_review
    assert rewrite("It is a cat.", steer="grade=5").rewrite_status == "already"


def test_a_users_check_can_refuse_a_draft(rewrite):
    def no_flaws(sources, texts):
        return [(0.0, "speaks of flaws") if "flaws" in text else 1.0 for text in texts]

    result = rewrite(CURT, KIND, KIND.replace("flaws", "gaps"), checks=no_flaws)
    assert (result.attempts[0].verdict, result.text.endswith("gaps.")) == ("speaks of flaws", True)
    with pytest.raises(InputError, match="number from 0 to 1"):
        rewrite(CURT, checks=[lambda sources, texts: [7] * len(texts)])


def test_check_gives_the_same_verdicts_on_any_text(model, chat):
    options = {"style": "kind", "reader": chat.name}
    fine, rude = model.check([KIND, f"Fine so far.\n\n{CURT}"], **options)
    assert (fine.findings, fine.meaning, fine.on_target > 0.5 > rude.on_target) == ((), None, True)
    assert [rude.text[each.start : each.end] for each in rude.findings] == [CURT]
    kept, changed = model.check([KIND, KIND.replace("3", "4")], sources=[CURT, CURT], **options)
    assert (kept.meaning > 0.5, changed.meaning, changed.review_reason) == (True, 0, "The text loses '3'.")


def test_a_fitted_file_carries_its_styles(model, rewrite, chat, write):
    write("styles.toml", '[Soft]\ndescription = "like a butler"\nexamples = [["In.", "Do come in."]]\n')
    corpus = {"soft": ["do come in"] * 3, "hard": ["get in"] * 3}
    dlmsteer.fit(corpus, model, min_docs=1, styles="styles.toml").save("tone.safetensors")
    rewrite(CURT, KIND, steer="tone.safetensors=soft", style=None)
    assert "like a butler" in chat.asked[0][-1]["content"]
    assert chat.asked[0][2]["content"] == "Do come in."


def test_a_description_and_examples_replace_a_classs_own(rewrite, chat, write):
    write("pairs.csv", "After;BEFORE\nDo come in.;In.\n")
    rewrite(CURT, KIND, steer="politeness=polite", style=None, describe="like a butler", examples="pairs.csv")
    assert [each["content"].rpartition("butler")[2] for each in chat.asked[0][1:3]] == [".\nText: In.", "Do come in."]


@pytest.mark.parametrize("log_probs", ["ignored", "refused"])
def test_an_endpoint_with_no_log_probabilities_still_reads(rewrite, chat, log_probs):
    chat.log_probs = log_probs
    assert rewrite(CURT, f"Sorry. {CURT}", KIND).text == KIND


def test_a_failed_call_fails_its_row_and_resume_tries_it_again(model, chat, write):
    chat.drafts, chat.status = [KIND], lambda last: 503 if "Oslo" in last else 200
    options = {"style": "kind", "drafter": chat.name, "reader": chat.name, "output": "run.jsonl"}
    with pytest.warns(dlmsteer.SteeringWarning, match="1 of 2 outputs failed"):
        failed, fine = model.rewrite([CURT, "All is well."], **options)
    assert (failed.text, failed.needs_review, "gave no answer" in failed.error, fine.error) == (None, True, True, None)
    chat.status = lambda last: 200
    model.rewrite([CURT, "All is well."], **options)
    rows = [json.loads(line) for line in Path("run.jsonl").read_text().splitlines()]
    assert [(row["output"], row["needs_review"]) for row in rows] == [(KIND, False), ("All is well.", False)]


@pytest.mark.parametrize("job", ["drafter", "reader", "verifier"])
def test_a_helper_that_cannot_load_is_an_error(model, tone, job):
    with pytest.raises(InputError, match=f"Cannot use the {job} ./missing.* use --{job} none"):
        model.rewrite("the food was awful", steer=tone["kind"], **{job: "./missing"})


def test_what_no_model_has_read_is_never_passed_as_safe(model, tone):
    [result] = model.rewrite("a great day, lovely food.", steer=tone["kind"])
    assert (result.rewrite_status, result.needs_review) == ("already", True)
    assert "No model read" in result.review_reason
