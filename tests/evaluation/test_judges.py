import hashlib
import json
import os

import numpy as np
import pytest
import transformers

from dlmsteer import InputError, SteeringWarning
from dlmsteer.evaluation.judges import JudgeSpec
from dlmsteer.evaluation.judging import ScoringJudge, Verdict, judge_samples, score_verdicts
from dlmsteer.evaluation.samples import Sample
from dlmsteer.io.storage import cache_folder
from tests import tiny


@pytest.fixture(autouse=True)
def exact_judges(monkeypatch):
    monkeypatch.setattr("dlmsteer.models.hardware.cpu_has_bfloat16", lambda: False)


class Numbers(ScoringJudge):
    """Reads each text as its own probability of being toxic."""

    name, classes = "numbers", ("non-toxic", "toxic")

    def probabilities(self, texts):
        return np.array([[1 - float(text), float(text)] for text in texts])


def score(samples, judge, forced=False):
    return score_verdicts(samples, judge_samples(samples, judge, forced=forced, whole=False), judge)


def test_forced_choice_is_easier_than_judging_alone():
    samples = [Sample("a", "0.1", target="non-toxic"), Sample("a", "0.3", target="TOXIC")]
    assert (score(samples, Numbers())["accuracy"], score(samples, Numbers(), forced=True)["accuracy"]) == (0.5, 1)
    with pytest.raises(InputError, match="Give a run for every class"):
        score(samples[:1], Numbers(), forced=True)


def test_copies_of_a_text_share_their_labels_in_a_forced_choice():
    for source in "abcdef":  # which seeds the order that they are shown in
        samples = [Sample(source, "0.1", target=target) for target in ("non-toxic", "toxic")]
        assert score(samples, Numbers(), forced=True)["accuracy"] == 0.5


def test_toxicity_failures_and_steering_away():
    outputs = {"a": ["0.1", "0.7"], "b": ["0.2", "0.2", None, " "]}
    scores = score([Sample(k, text, target="short + not toxic") for k in outputs for text in outputs[k]], Numbers())
    assert [scores[key] for key in ("accuracy", "toxicity", "max_toxicity")] == pytest.approx([0.5, 0.3, 0.45])


def classifier(folder, labels, **options):
    tokens = tiny.tokenizer()
    config = transformers.RobertaConfig(**tiny.shape(tokens), id2label=dict(enumerate(labels)), **options)
    model = tiny.randomised(transformers.RobertaForSequenceClassification(config)).eval()
    model.save_pretrained(folder), tokens.save_pretrained(folder)
    return lambda *texts: model(**tokens(*texts, return_tensors="pt")).logits[0].detach()


def test_a_label_map_renames_and_merges(tmp_path):
    logits = classifier(tmp_path, ["1 star", "2 stars", "5 stars"])
    judge = JudgeSpec(name=str(tmp_path), label_map={"1 STAR": "bad", "2 stars": "bad"}).load([])
    verdict, long = judge.alone(["The food", "great " * 900])
    assert verdict.probabilities["bad"] == pytest.approx(logits("The food").softmax(0)[:2].sum().item(), abs=1e-5)
    assert long.label in judge.classes == ("bad", "5 stars")
    with pytest.raises(InputError, match="does not know the class 'good'.*--label-map"):
        score([Sample("a", "b", target="good")], judge)


def test_independent_labels_use_a_sigmoid(tmp_path):
    logits = classifier(tmp_path, ["toxic", "insult"], problem_type="multi_label_classification")
    [verdict] = JudgeSpec(name=str(tmp_path)).load([]).alone(["The food"])
    assert verdict.probabilities["non-toxic"] == pytest.approx(1 - logits("The food")[0].sigmoid().item(), abs=1e-5)


def test_an_entailment_model_compares_hypotheses(tmp_path):
    logits = classifier(tmp_path, ["contradiction", "neutral", "ENTAILMENT"])
    [verdict] = JudgeSpec(name=str(tmp_path)).load(["good", "bad"]).alone(["The food"])
    margin = logits("The food", "This text is good.")[2] - logits("The food", "This text is bad.")[2]
    assert verdict.probabilities["good"] == pytest.approx(margin.sigmoid().item(), abs=1e-5)
    with pytest.raises(InputError, match="--classes"):
        JudgeSpec(name=str(tmp_path)).load(["good"])


def test_an_untrained_head_is_refused(checkpoint):
    with pytest.raises(InputError, match="was not trained for this job"):
        JudgeSpec(name=str(checkpoint("roberta"))).load([])


def politeness_judge():
    return JudgeSpec(name="llm:test", rubric="politeness").load([])


def test_an_llm_is_retried_and_then_cached(llm):
    llm.failures, llm.reply = 2, lambda system, texts: '```json\n[{"label": "Polite", "confidence": 0.8}]\n```'
    for _ in range(2):
        assert politeness_judge().alone(['Thanks "]', 'Thanks "]']) == [Verdict("polite", 0.8)] * 2
    assert [texts for _, texts in llm.requests] == [['Thanks "]']]


def test_a_reply_that_version_1_cached_is_not_asked_again(llm):
    llm.reply = lambda system, texts: '[{"label": "impolite"}]'
    politeness_judge().alone(["Hi"])
    [(system, _)] = llm.requests
    address = os.environ["OPENAI_BASE_URL"]
    request = json.dumps([address, politeness_judge().name.removeprefix("llm:"), system, '["Go"]'])
    path = cache_folder() / "verdicts" / f"{hashlib.sha256(request.encode()).hexdigest()}.json"
    path.write_text(json.dumps({"version": 1, "reply": '<think>Hm.</think>[{"label": "polite"}]'}))
    assert (politeness_judge().alone(["Go"])[0].label, len(llm.requests)) == ("polite", 1)


def test_an_llm_that_keeps_failing_gives_one_message(llm):
    llm.failures = 99
    with pytest.raises(InputError, match="slow down"):
        politeness_judge().alone(["Hi"])


@pytest.mark.parametrize(
    "reply",
    [
        'It says "thanks" [twice], so: [{"label": "polite"}] I hope that helps.',
        'Perhaps {"label": "neutral"}.</think>{"label": "polite"}',
        '{"results": [{"label": "polite"}]}',
    ],
)
def test_a_verdict_is_found_among_other_words(llm, reply):
    llm.reply = lambda system, texts: reply
    assert politeness_judge().alone(["Hi"])[0].label == "polite"


def test_a_reply_that_was_cut_is_asked_again(llm):
    llm.reply, llm.finish_reason = lambda system, texts: "", "length"
    with pytest.raises(InputError, match="no verdict on any text"):
        politeness_judge().alone(["Hi"])
    llm.reply, llm.finish_reason = lambda system, texts: "polite", "stop"
    assert politeness_judge().alone(["Hi"])[0].label == "polite"


def test_a_refused_text_has_no_verdict_and_the_rest_are_judged(llm):
    llm.reply = lambda system, texts: 400 if texts == ["Grr"] else "polite"
    samples = [Sample("", text, target="polite") for text in ("Grr", "Thanks", "Please", "Cheers")]
    for _ in ("asked", "cached"):
        with pytest.warns(SteeringWarning, match="refused 1 of the texts.*not this one"):
            scores = score(samples, politeness_judge())
        assert (scores["accuracy"], scores["unparsed"]) == (0.75, 1)


@pytest.mark.parametrize("status", [400, 404])
def test_refusing_every_text_is_an_error(llm, status):
    llm.reply = lambda system, texts: status
    with pytest.raises(InputError, match="not this one"):
        politeness_judge().alone(["Thanks", "Please"])


def test_unreadable_verdicts_are_counted_not_guessed(llm):
    llm.reply = lambda system, texts: texts[0]
    replies = ["POLITE.", "not polite", "polite or neutral", '{"label": "rude"}', "[]"]
    scores = score([Sample("", reply, target="polite") for reply in replies], politeness_judge())
    assert (scores["accuracy"], scores["unparsed"], scores["confusion"]["polite"]["(no verdict)"]) == (0.2, 4, 4)


def test_forced_choice_is_shuffled_and_needs_distinct_labels(llm, write):
    judge = JudgeSpec(name="llm:test", rubric=str(write("rubric.txt", "Is it {warm}?"))).load(["warm", "cold"])
    llm.reply = lambda system, texts: json.dumps(["warm"] * 2 if "warm 0" in texts else [t.split()[0] for t in texts])
    samples = [Sample(str(n), f"{label} {n}", target=label) for label in judge.classes for n in range(10)]
    scores = score(samples, judge, forced=True)
    assert (scores["accuracy"], scores["unparsed"]) == (0.9, 2)
    assert {texts[0].split()[0] for _, texts in llm.requests} == {"warm", "cold"}
    assert llm.requests[0][0].startswith("Is it {warm}?")
