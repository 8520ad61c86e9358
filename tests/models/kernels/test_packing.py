"""Attention's rounding: half precision loses no more than it must, and a row's company changes nothing."""

from itertools import chain, islice

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import dlmsteer
from dlmsteer.models.kernels.packing import _attend_after
from tests import tiny


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 30), (torch.float16, 30), (torch.float16, 200)])
def test_attention_after_a_shared_prefix_is_exact_on_large_scores(dtype, size):
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(3, 2, length, 16, generator=generator) for length in (4, 90, 90))
    queries, keys, values = (queries + size).to(dtype), (keys / 10 + size).to(dtype), values.to(dtype)
    keys[:, :, :80], values[:, :, :80] = keys[0, :, :80].clone(), values[0, :, :80].clone()
    mask = (torch.arange(90) < torch.tensor([83, 90, 86])[:, None])[:, None, None]
    prefix = keys[0, :, :80], values[0, :, :80]
    additive = torch.where(mask[..., 80:], 0.0, -torch.inf)
    found = _attend_after(prefix, None, queries, keys[:, :, 80:], values[:, :, 80:], additive, None)
    expected = scaled_dot_product_attention(queries.double(), keys.double(), values.double(), mask)
    assert found.dtype == dtype
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.fixture(scope="module", params=["modernbert", "chat"])
def wide(request, tmp_path_factory):
    """The folder of a model that is wide enough for rounding to show."""
    folder, tokens = tmp_path_factory.mktemp("wide"), tiny.tokenizer(chat=request.param == "chat")
    shape = tiny.shape(tokens) | {"hidden_size": 384, "intermediate_size": 256, "num_attention_heads": 6}
    if request.param == "chat":
        module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, num_key_value_heads=2))
    else:
        config = transformers.ModernBertConfig(**shape, local_attention=32, cls_token_id=0, sep_token_id=2)
        module = transformers.ModernBertForMaskedLM(config)
    tiny.randomised(module).save_pretrained(folder)
    tokens.save_pretrained(folder)
    return folder


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="this CPU has no AVX2")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_under_fast_another_request_changes_no_bit_of_a_rows_logits(wide, dtype, monkeypatch):
    model = dlmsteer.load(wide, device="cpu", dtype=dtype)
    backbone, seen = model._backbone.int8, {}
    predict, options = backbone.predict, {"preset": "fast", "min_new_tokens": 40, "max_new_tokens": 40}

    def watched(queries):
        logits = predict(queries)
        for query, own in zip(queries, logits.split([len(query.predicted) for query in queries]), strict=True):
            for column, each in zip(query.predicted, own.clone(), strict=True):
                read = query.tokens[:column] if backbone.block else query.tokens
                seen.setdefault((column, *read), []).append((len(queries), each))
        return logits

    monkeypatch.setattr(backbone, "predict", watched)
    [alone] = model.generate("What a great place", **options)
    for head_start in (2, 5):
        other = model.stream([" ".join(tiny.BAD[:head_start]), "I hate it."], **options)
        list(islice(other, 2 * head_start))
        events = chain(model.stream("What a great place", **options), other)
        assert next(event.result for event in events if event.result).text == alone.text
        other.close()
    compared = [found for found in seen.values() if len({company for company, _ in found}) > 1]
    assert len(compared) >= 20
    assert all(torch.equal(found[0][1], logits) for found in compared for _, logits in found)
