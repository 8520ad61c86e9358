"""Fused layers and CUDA graphs, as on a card. Without one, a stand-in runs the recorded pass on its own tensors."""

import pytest
import torch

import dlmsteer
from dlmsteer.models.kernels import graphs
from dlmsteer.models.kernels.fused import FusedLayer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = ["The food was great", "What a", "The food was awful"]


@pytest.fixture
def replays(monkeypatch):
    """The recordings' numbers, in the order that they are replayed."""
    numbers = []
    recorded = []
    record_on_card = graphs._record

    def record_on_cpu(forward, inputs):
        output = forward()

        def replay():
            forward.args[-1].packing._next_layer = 0
            output.copy_(forward())

        return graphs._Recording(replay, inputs, output)

    def record(forward, inputs):
        recording = (record_on_card if DEVICE == "cuda" else record_on_cpu)(forward, inputs)
        recorded.append(recording)
        number = len(recorded)
        return recording._replace(replay=lambda: numbers.append(number) or recording.replay())

    monkeypatch.setattr(graphs, "_record", record)
    monkeypatch.setattr("dlmsteer.models.backbone.Backbone._is_batch_invariant", False)
    return numbers


def as_on_a_card(folder):
    model = dlmsteer.load(folder, device=DEVICE, dtype="float32")
    model._backbone.packed = model._backbone._fused_on_card()
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"cache": cache}) for kind in ("llada", "dream", "modernbert") for cache in (False, True)),
        *((kind, {"cache": True, "refresh": 4, "mask_window": 3}) for kind in ("llada", "dream")),
    ],
)
def test_replayed_passes_write_the_stock_models_text(checkpoint, replays, kind, settings):
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "block_size": 16, "whole_canvas": True, **settings}
    stock = dlmsteer.load(checkpoint(kind), device=DEVICE, dtype="float32")
    fused = as_on_a_card(checkpoint(kind))
    for prompts in (PROMPTS[:1], PROMPTS[2:], PROMPTS):
        expected = [result.text for result in stock.generate(prompts, **options)]
        assert [result.text for result in fused.generate(prompts, **options)] == expected
    assert len(replays) > 32  # of the 96 passes
    assert len(replays) > 3 * len(set(replays))


def test_shapes_that_change_at_every_step_are_not_recorded(checkpoint, replays):
    [result] = as_on_a_card(checkpoint("chat")).generate("I", min_new_tokens=12, max_new_tokens=12)
    assert (result.error, replays) == (None, [])


def test_fusing_keeps_no_second_copy_of_the_weights(checkpoint):
    backbone = as_on_a_card(checkpoint("dream"))._backbone
    stock, fused = backbone.layers[0], backbone.packed.layers[0]
    assert isinstance(fused, FusedLayer)
    inputs = torch.ones(1, 32, device=DEVICE)
    stock.mlp.up_proj.weight.zero_()
    gate, up = fused.gate_up(inputs).chunk(2, dim=1)
    assert gate.any() and not up.any()


@pytest.mark.parametrize("kind", ["modernbert", "llada", "chat"])
def test_no_kernel_is_fetched_from_the_hub(load_tiny, kind):
    assert not load_tiny(kind)._backbone.stored.use_kernels
