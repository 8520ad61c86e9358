from dataclasses import replace

import pytest
import torch

from dlmsteer.models.kernels.cache import Query
from tests.tiny import SPARE_LOGITS


def batch(lengths, left=False):
    tokens = torch.randint(10, 300, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    attention = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return tokens, attention.flip(1) if left else attention


@pytest.mark.parametrize("left", [False, True])
def test_padding_changes_nothing(any_model, left):
    backbone = any_model._backbone
    tokens, attention = batch([5, 40], left)
    alone = tokens[:1, attention[0]]
    rows, columns = attention[:1].nonzero(as_tuple=True)
    expected = backbone.logits(alone, alone > 0, rows[1:], torch.arange(1, 5))
    torch.testing.assert_close(backbone.logits(tokens, attention, rows[1:], columns[1:]), expected, atol=1e-4, rtol=0)


def test_logits_are_the_stock_models_from_ids_or_embeddings(any_model):
    backbone = any_model._backbone
    tokens, attention = batch([9, 9])
    rows, columns = torch.tensor([0, 1, 1]), torch.tensor([4, 1, 8])
    expected = backbone.module(tokens).logits[rows, columns - backbone.shift]
    for inputs in (tokens, backbone.module.get_input_embeddings()(tokens)):
        torch.testing.assert_close(backbone.logits(inputs, attention, rows, columns), expected, atol=1e-4, rtol=0)


def test_attention_runs_both_ways(any_model):
    tokens, attention = batch([6, 6])
    tokens[1, :-1] = tokens[0, :-1]
    first, second = any_model._backbone.logits(tokens, attention, torch.tensor([0, 1]), torch.tensor([2, 2]))
    assert not torch.allclose(first, second, atol=1e-3)


def test_packed_and_cached_passes_give_the_padded_ones_logits(any_model):
    backbone, lengths, wanted = any_model._backbone, [12, 70, 21], [[7, 8, 9, 10], [65, 66], [3, 9]]
    tokens, attention = batch(lengths)
    rows, columns = torch.tensor([(row, column) for row, own in enumerate(wanted) for column in own]).T
    expected = backbone.logits(tokens, attention, rows, columns)
    whole = [Query(tokens[row, :size].tolist(), wanted[row], range(size)) for row, size in enumerate(lengths)]
    filling = [replace(query, slot=backbone.cache.slot(len(query.tokens))) for query in whole]
    reading = [
        replace(query, computed=sorted({*query.predicted, *(each - backbone.shift for each in query.predicted)}))
        for query in filling
    ]
    for queries in (whole, filling, reading):
        torch.testing.assert_close(backbone.predict(queries), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(backbone.predict(reading[1:]), expected[4:], atol=1e-4, rtol=0)


def test_the_module_is_the_stock_one_after_an_error(model):
    backbone = model._backbone
    tokens, attention = batch([4])
    with pytest.raises(IndexError):
        backbone.logits(tokens, attention, torch.tensor([7]), torch.tensor([0]))
    assert backbone.module(tokens).logits.shape[:2] == (1, 4)


def test_control_tokens_and_spare_ids_are_never_sampled(any_model, predict):
    backbone = any_model._backbone
    ids = backbone.vocabulary.ids
    forbidden = [ids["[MASK]"], ids["[unused0]"], ids["<|start|>"], *range(-SPARE_LOGITS, 0)]

    def favour(logits, rows, columns):
        logits[:, forbidden] = 1000
        logits[:, ids["a"]] = 100

    predict(any_model, favour)
    assert any_model.generate("Hi", max_new_tokens=5)[0].text == "aaaaa"


def test_a_masked_lm_with_a_chat_template_chats(load_tiny):
    model = load_tiny("chatbert")
    ids = model._backbone.vocabulary.ids
    assert model._backbone.stop_ids == {ids["<|end|>"], ids["<|eot_id|>"]}
    assert model.generate("Hi", system="Be kind", max_new_tokens=3)[0].task == "chat"
