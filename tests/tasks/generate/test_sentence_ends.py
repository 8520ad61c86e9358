import pytest

from dlmsteer import InputError
from dlmsteer.steering.paced import PLAIN_PREFACE
from dlmsteer.text.sentences import sentences
from tests.tasks.generate.test_generation import script

STORY = " love it. Lovely day. Rude staff! Lovely people. Rude food was" + " great" * 150


@pytest.fixture
def tell(model, predict):
    """tell(**settings) continues "I" with a model that is sure of the story."""

    def tell(**settings):
        script(predict, model, STORY, 2)
        [result] = model.generate("I", instruct=False, **settings)
        return result.text, result.finish_reason

    return tell


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"sentences": 1}, " love it."),
        ({"sentences": 2}, " love it. Lovely day."),
        ({"sentences": 3}, " love it. Lovely day. Rude staff!"),
        ({"sentences": 1, "min_new_tokens": 5}, " love it. Lovely day."),
    ],
)
def test_whole_sentences_are_written(tell, settings, text):
    assert tell(**settings) == (text, "stop")


def test_a_given_length_is_exact_and_cuts_sentences_short(tell):
    assert tell(max_new_tokens=4) == (" love it. Lovely", "length")
    assert tell(max_new_tokens=2, sentences=2) == (" love it", "length")


def test_with_no_length_a_model_that_cannot_stop_writes_two_sentences(tell):
    assert tell() == (" love it. Lovely day.", "stop")


@pytest.mark.parametrize("marks", [" 7,8.8,9,9", " ^. ^. ^.", " B-7.", " Take x: 5,y: 6."])
def test_with_no_length_a_run_of_marks_after_a_sentence_is_never_shown(model, predict, marks):
    script(predict, model, " love food." + marks * 40, 2)
    texts = [event.text for event in model.stream("I", instruct=False)]
    assert texts[-1].startswith(" love food.") and marks not in texts[-1]
    assert all(texts[-1].startswith(text) for text in texts)


def test_with_no_length_a_sentence_that_runs_out_of_room_is_left_out(model, predict):
    script(predict, model, " love it. Lovely" + " great" * 150, 2)
    *earlier, last = model.stream("I", instruct=False)
    assert (last.text, last.result.finish_reason) == (" love it.", "stop")
    assert all(last.text.startswith(event.text) for event in earlier)


@pytest.mark.parametrize("kind", ["causal", "llada"])
def test_with_no_length_a_continuation_runs_on_to_the_end_of_a_sentence(load_tiny, predict, kind):
    model = load_tiny(kind)
    first = " love" + " great" * 130 + " food."
    start = len(model._backbone.frame(chat=False)[0]) + 1
    script(predict, model, first + " Lovely day." * 50, start)
    [result] = model.generate("I", chat=False)
    assert result.text == first


def test_a_stream_never_shows_text_past_the_last_sentence(model, predict):
    script(predict, model, STORY, 2)
    texts = [event.text for event in model.stream("I", sentences=2, instruct=False)]
    assert all(texts[-1].startswith(text) for text in texts) and len(set(texts)) > 3


@pytest.mark.parametrize("sequel", [" great", "What"])
def test_no_word_is_glued_to_a_full_stop_or_follows_it_in_lower_case(model, predict, sequel):
    script(predict, model, f" love food.{sequel}" + " day" * 150, 2)
    [result] = model.generate("I", sentences=1, instruct=False)
    assert result.text.startswith(" love food.") and not result.text.startswith(f" love food.{sequel}")


def test_unsteered_prose_follows_a_plain_preface_and_a_bare_length_has_none(model):
    def prompt_tokens(**settings):
        *_, last = model.stream("I", **settings)
        return last.prompt_tokens

    bare = prompt_tokens(max_new_tokens=4)
    assert prompt_tokens(sentences=1, instruct=False) == bare
    assert prompt_tokens(sentences=1) >= bare + len(PLAIN_PREFACE.split())
    assert prompt_tokens(sentences=1, steer="sentiment=positive@0") == prompt_tokens(sentences=1)


def test_infill_takes_no_number_of_sentences(model):
    with pytest.raises(InputError, match="sentences"):
        model.infill("I ___ it.", sentences=2)


def test_one_real_sentence_has_the_label(real_model):
    results = real_model.generate(["The hotel", "The soup"], steer="sentiment=negative", sentences=1, preset="fast")
    cues = {"terrible", "horrible", "awful", "bad", "worst", "poor", "disgusting", "dirty", "bland", "disappointing"}
    assert [len(sentences(each.input + each.text)) for each in results] == [1, 1]
    assert all(each.finish_reason == "stop" for each in results)
    assert any(cue in each.text for each in results for cue in cues)


def test_the_plain_preface_gives_way_to_a_prompt_that_needs_its_room(model):
    prompt = " food" * 180
    *_, last = model.stream(prompt, sentences=1, max_new_tokens=8)
    assert (last.result.error, last.prompt_tokens) == (None, 181)
