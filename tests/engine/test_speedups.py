import itertools

import pytest
import torch

import dlmsteer
from dlmsteer.engine import masked
from dlmsteer.models.loading import storage_scheme

PROMPTS = ["I", "The food was great and the staff were", "What a"]


def texts(results):
    return [result.text for result in results]


def steps(result):
    return 1 + max(commit.step for commit in result.trace)


def test_sure_tokens_are_committed_together_but_never_twice(model, vocabulary, predict):
    wanted = torch.tensor(vocabulary.encode(" the food food was"))

    def sure(logits, rows, columns):
        logits.zero_()[torch.arange(len(columns)), wanted[columns - 2]] = 20

    predict(model, sure)
    results = [model.generate("I", max_new_tokens=4, threshold=each, trace=True)[0] for each in (0, 0.9)]
    assert texts(results) == [" the food food was"] * 2
    assert [steps(result) for result in results] == [4, 2]


def test_a_bias_alone_makes_no_token_sure(model, mood, predict):
    predict(model, lambda logits, rows, columns: logits.zero_())
    options = {"preset": "paper", "threshold": 0.9, "max_new_tokens": 4, "temperature": 0, "trace": True}
    [result] = model.generate("I", steer=mood["good"].at(50), **options)
    assert min(commit.probability for commit in result.trace) > 0.9
    assert steps(result) == 4


def test_fast_rows_do_not_depend_on_their_batch(any_model):
    options = {"preset": "fast", "int8": False, "max_new_tokens": 24, "block_size": 4, "refresh": 3, "threshold": 0.2}
    together, alone = (any_model.generate(PROMPTS, batch_size=size, **options) for size in (8, 1))
    assert texts(together) == texts(alone)


def test_a_refresh_as_long_as_the_text_changes_nothing(any_model):
    """Blocks are of two, since from a third step on a refresh window skips the block's older tokens."""
    options = {"cache": True, "max_new_tokens": 16, "block_size": 2, "lookahead": 2}
    assert texts(any_model.generate(PROMPTS, refresh=99, **options)) == texts(any_model.generate(PROMPTS, **options))


def test_work_grows_linearly_with_a_refresh_window(model, monkeypatch):
    widths, predict = [], model._backbone.predict
    monkeypatch.setattr(model._backbone, "predict", lambda all_: widths.append(len(all_[0].computed)) or predict(all_))
    model.generate("I", max_new_tokens=200, refresh=8)
    assert max(widths) == 8 + 4 + 3 + 1  # recent tokens, the block, the lookahead and [SEP]
    assert widths[5:8] == [4, 3, 2]  # within a block, its masks and the token just written


@pytest.mark.parametrize("length", [40, 80])
def test_a_window_ahead_bounds_the_work_on_a_whole_canvas(model, monkeypatch, length):
    widths, predict = [], model._backbone.predict
    monkeypatch.setattr(model._backbone, "predict", lambda all_: widths.append(len(all_[0].computed)) or predict(all_))
    model.generate("I", max_new_tokens=length, whole_canvas=True, refresh=8, refresh_ahead=6)
    assert widths[0] > length  # the first pass fills the cache
    assert max(widths[1:]) == 8 + 4 + 6  # recent tokens, the block and the masks ahead


@pytest.mark.parametrize("kind", ["modernbert", "llada", "dream"])
@pytest.mark.parametrize("preset", ["default", "fast", "paper"])
def test_a_step_reads_from_the_device_once(checkpoint, monkeypatch, kind, preset):
    """The meta device holds no data, so any other read fails, as does mixing it with the host's tensors."""
    model = dlmsteer.load(checkpoint(kind), device="cpu", dtype="float32")
    steering = dlmsteer.fit({"a": ["The food"], "b": ["What a"]}, model, min_docs=1)["a"]
    model._backbone.module.to("meta")
    reads, words = itertools.count(), model._vocabulary.encode(" food was great and the staff")

    def download(*columns):
        assert all(column.is_meta for column in columns)
        token, sure = words[next(reads)], [[False] * len(each) for each in columns[4:]]
        return [[0], [token], [-1.0], [-1.0], *sure]

    monkeypatch.setattr(masked, "download", download)
    [result] = model.generate("I", steer=steering, preset=preset, max_new_tokens=6, block_size=3, trace=True)
    assert next(reads) == steps(result) == 6


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("MPS backend out of memory (MPS allocated)")])
def test_running_out_of_memory_halves_the_batch_and_loses_no_row(model, predict, error):
    expected, sizes = texts(model.generate(PROMPTS * 3, max_new_tokens=3)), []

    def small(logits, rows, columns):
        sizes.append(len(rows.unique()))
        if sizes[-1] > 2:
            raise error

    predict(model, small)
    assert texts(model.generate(PROMPTS * 3, max_new_tokens=3)) == expected
    assert [size for size in sizes if size > 2] == [9, 4]


def test_weights_can_be_quantised_as_they_load(checkpoint):
    model = dlmsteer.load(checkpoint("llada"), device="cpu", dtype="int8")
    assert "Int8" in model._backbone.precision
    assert model._backbone.int8 is model._backbone
    assert model.generate("I", max_new_tokens=4)[0].error is None
    with pytest.raises(dlmsteer.InputError, match="int4 needs a CUDA device"):
        dlmsteer.load(checkpoint("llada"), device="cpu", dtype="int4")


def test_int4_is_refused_on_a_card_without_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    with pytest.raises(dlmsteer.InputError, match="int4 needs a card that computes in bfloat16"):
        storage_scheme("int4", torch.device("cuda"))


def test_compiled_blocks_give_the_same_text(checkpoint, model, monkeypatch):
    compile_, graphs = torch.nn.Module.compile, []

    def backend(graph, inputs):  # the real one needs a C++ compiler
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch.nn.Module, "compile", lambda self, **options: compile_(self, backend=backend, **options))
    compiled = dlmsteer.load(checkpoint(), device="cpu", dtype="float32", compile=True)
    assert texts(compiled.generate(PROMPTS, max_new_tokens=6)) == texts(model.generate(PROMPTS, max_new_tokens=6))
    assert graphs


@pytest.mark.parametrize("kind", ["llada", "dream"])
def test_a_window_of_masks_bounds_each_step(load_tiny, monkeypatch, kind):
    model = load_tiny(kind)
    queries, predict = [], model._backbone.predict
    monkeypatch.setattr(model._backbone, "predict", lambda all_: queries.append(all_[0]) or predict(all_))
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "cache": True, "refresh": 4, "trace": True}
    [result] = model.generate("I", mask_window=3, **options)
    assert [len(query.predicted) for query in queries] == [3] * 14 + [2, 1]
    assert max(len(query.computed) for query in queries[1:]) <= 4 + 3 * model._backbone.shift
    assert all(commit.position < commit.step + 3 for commit in result.trace)


def test_a_window_widens_to_what_a_step_must_commit(load_tiny):
    [result] = load_tiny("llada").generate(
        "I", mask_window=1, steps=4, min_new_tokens=16, max_new_tokens=16, trace=True
    )
    assert (len(result.trace), steps(result)) == (16, 4)


def test_a_window_ends_at_a_written_stop(load_tiny, predict):
    model = load_tiny("llada")
    stop, word = min(model._backbone.stop_ids), model._vocabulary.encode(" food")[0]

    def sure_of_the_end(logits, rows, columns):
        starts.append(int(columns.min()))
        offsets = columns - starts[0]
        logits.zero_()[:, word] = 5
        logits[:, stop] = torch.where(offsets < 2, 0, 12 - offsets / 4)

    predict(model, sure_of_the_end)
    taken = []
    for window in (None, 16):
        starts = []
        [result] = model.generate("I", max_new_tokens=16, mask_window=window, trace=True)
        assert result.text == "food food"
        taken.append(steps(result))
    assert taken == [16, 3]


@pytest.mark.parametrize("kind", ["llada", "dream"])
def test_a_window_computes_every_position_that_a_grammar_or_a_revision_predicts(load_tiny, monkeypatch, kind):
    model = load_tiny(kind)
    queries, predict = [], model._backbone.predict
    monkeypatch.setattr(model._backbone, "predict", lambda all_: queries.extend(all_) or predict(all_))
    options = {"preset": "fast", "int8": False, "max_new_tokens": 80}
    results = model.generate("I", regex=r"([a-z] was the food and the staff, ){3}[a-z]{4}", **options)
    results += model.generate("I", revisions=2, **options)
    assert [result.error for result in results] == [None, None]
    shift = model._backbone.shift
    assert all(column - shift in query.computed for query in queries for column in query.predicted)
