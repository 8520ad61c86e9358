"""Packed weights and fused blocks, held to the stock model."""

import pytest
import torch
import transformers

import dlmsteer
from dlmsteer.models.hardware import works
from dlmsteer.models.kernels import linear
from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.kernels.fused import FusedLayer
from dlmsteer.models.loading import load_compact
from tests import tiny

pytestmark = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="this CPU has no AVX2")

FUSED = ["modernbert", "llada", "dream", "chat", "mistral"]
KERNELS = [(linear._onednn_float, torch.float32), (linear._fbgemm_half, torch.float32)]
KERNELS += [(linear.unpacked, torch.int8), (linear.laid_out, torch.int8)]
QUERIES = [Query(range(10, 30), [3, 19], range(20)), Query(range(40, 47), [5], range(7))]


@pytest.fixture
def load(checkpoint, monkeypatch, tmp_path):
    """Pack even a tiny model. Its norms and biases are made to matter."""
    monkeypatch.setattr("dlmsteer.models.backbone._PACKED_WEIGHTS", (0, 1e9))

    def folder(kind):
        if kind != "mistral":
            return checkpoint(kind)
        (tokens := tiny.tokenizer()).save_pretrained(tmp_path)
        config = transformers.MistralConfig(**tiny.shape(tokens), num_key_value_heads=2, head_dim=16, sliding_window=5)
        tiny.randomised(transformers.MistralForCausalLM(config)).save_pretrained(tmp_path)
        return tmp_path

    def load(kind, dtype="float32"):
        model, generator = dlmsteer.load(folder(kind), device="cpu", dtype=dtype), torch.Generator().manual_seed(0)
        for vector in (each for each in model._backbone.module.parameters() if each.dim() == 1):
            vector += 0.2 * torch.randn(len(vector), generator=generator)
        return model

    return load


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1]


@pytest.mark.parametrize("kind", [*FUSED, "roberta", "sdar"])
def test_a_packed_model_gives_the_stock_logits_with_and_without_padding(load, kind):
    stock = load(kind)._backbone
    before = stock.predict(QUERIES)
    assert stock.packed is not stock
    assert isinstance(stock.packed.layers[0], FusedLayer) == (kind in FUSED)
    torch.testing.assert_close(stock.packed.predict(QUERIES), before, atol=2e-4, rtol=0)
    tokens = torch.tensor([[*range(10, 20)], [*range(20, 26), 0, 0, 0, 0]])
    padded = tokens, tokens > 0, torch.tensor([0, 1]), torch.tensor([8, 4])
    torch.testing.assert_close(stock.packed.logits(*padded), stock.logits(*padded), atol=2e-4, rtol=0)
    assert torch.equal(stock.predict(QUERIES), before)


@pytest.mark.parametrize("kind", ["modernbert", "dream", "chat"])
def test_a_packed_model_writes_the_same_text_under_activation_steering(load, kind):
    packed, stock = load(kind), load(kind)
    stock._backbone.packer = None
    steering = dlmsteer.fit_activations({"good": tiny.GOOD, "bad": tiny.BAD}, stock)["bad"].at(3)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "cache": True}
    steered = packed.generate(tiny.GOOD, steer=steering, **options)
    assert steered == stock.generate(tiny.GOOD, steer=steering, **options) != packed.generate(tiny.GOOD, **options)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize("kind", ["modernbert", "dream"])
def test_sixteen_bits_are_close(load, kind, dtype):
    assert (
        correlation(load(kind, dtype)._backbone.packed.predict(QUERIES), load(kind)._backbone.predict(QUERIES)) > 0.98
    )


@pytest.mark.parametrize("process", ["masked", "simplex", "uniform"])
def test_a_packed_denoiser_writes_the_same_text(trained, monkeypatch, process):
    stock, packed = (dlmsteer.load(trained(process), device="cpu", dtype="float32") for _ in range(2))
    expected = stock.generate("", samples=3)
    monkeypatch.setattr("dlmsteer.models.backbone._PACKED_WEIGHTS", (0, 1e9))
    assert packed.generate("", samples=3) == expected
    assert packed._backbone.packed.is_packed


def test_paper_runs_on_the_stock_model_and_default_on_the_packed_one(load, predict):
    model, passes = load("modernbert"), []
    predict(model, lambda *_: passes.append(1))
    model.generate("I", max_new_tokens=2, preset="paper")
    assert not passes
    model.generate("I", max_new_tokens=2)
    assert len(passes) == 2


@pytest.mark.parametrize("kind", ["modernbert", "roberta", "llada", "dream"])
def test_int8_is_close_and_leaves_the_model_as_it_was(load_tiny, kind):
    backbone = load_tiny(kind)._backbone
    before, rough = backbone.predict(QUERIES), backbone.int8.predict(QUERIES)
    assert torch.equal(backbone.predict(QUERIES), before)
    assert not torch.equal(rough, before)
    assert correlation(rough, before) > 0.98
    assert load_tiny(kind).generate("I", preset="fast", max_new_tokens=4)[0].error is None


def test_a_helper_is_kept_only_in_int8(load_tiny):
    stock = load_tiny("chat")._backbone
    helper = load_compact(stock.vocabulary, "cpu")
    assert helper.int8 is helper.packed is helper
    assert not any(isinstance(each, torch.nn.Linear) for each in helper.module.modules())
    assert correlation(helper.predict(QUERIES), stock.predict(QUERIES)) > 0.98


def test_a_wide_layer_keeps_its_outputs_in_order():
    stock, inputs = torch.nn.Linear(8, 20_000).requires_grad_(False), torch.randn(1, 3, 8)
    torch.testing.assert_close(linear.PackedLinear(stock, linear.exact)(inputs), stock(inputs))


@pytest.mark.parametrize(
    ("dtype", "options", "rounds"),
    [
        ("auto", {}, True),
        ("float32", {}, False),
        ("auto", {"int8": False}, False),
        ("auto", {"preset": "paper"}, False),
    ],
)
def test_a_masked_lm_writes_in_int8_unless_told_otherwise(load, dtype, options, rounds):
    model = load("modernbert", dtype)
    model.generate("It is bad.", max_new_tokens=2, **options)
    assert ("int8" in vars(model._backbone)) == rounds
    if "preset" not in options:
        model.rewrite("It is bad.", steer="sentiment=positive", **options)
        assert ("int8" in vars(model._helpers.editor())) == rounds


def test_float32_is_rounded_only_when_the_dtype_was_left_open():
    weights, one = torch.full((8, 32), 1 + 2**-15), torch.eye(32)[:1]
    assert linear.exact(weights)(one).tolist() == [[1 + 2**-15] * 8]
    assert linear.half(weights)(one).tolist() == [[1.0] * 8]


@pytest.mark.parametrize("kernel", [linear._onednn_float, linear._fbgemm_half])
def test_each_of_torchs_private_float_kernels_multiplies_exactly(kernel):
    weights, inputs = torch.randint(-64, 65, (8, 32)).float(), torch.randint(-127, 128, (2, 3, 32)).float()
    assert torch.equal(kernel(weights)(inputs), inputs @ weights.T)


def test_torchs_private_operators_are_where_we_expect_them():
    assert all(works(*each) for each in KERNELS)
    assert linear.cpu_can_pack()
    assert all(hasattr(torch.cpu, f"_is_{each}_supported") for each in ("vnni", "avx512_bf16", "amx_tile"))


def gone(*_):
    raise AttributeError("no such operator")


@pytest.fixture
def untested():
    works.cache_clear()
    yield
    works.cache_clear()


@pytest.mark.parametrize(
    ("space", "name", "stand_in", "lost"),
    [
        (torch.ops.mkldnn, "_reorder_linear_weight", gone, "_onednn_float"),
        (torch.ops.quantized, "linear_prepack_fp16", gone, "_fbgemm_half"),
        (torch.ops.quantized, "linear_dynamic_fp16", lambda inputs, _: inputs.new_zeros(1, 9, 48), "_fbgemm_half"),
        (torch, "_make_per_channel_quantized_tensor", gone, "laid_out"),
        (torch, "_int_mm", gone, "unpacked"),
    ],
)
def test_an_operator_that_is_gone_or_wrong_costs_only_its_kernel(
    load, untested, monkeypatch, caplog, space, name, stand_in, lost
):
    monkeypatch.setattr(space, name, stand_in)
    assert [kernel.__name__ for kernel, dtype in KERNELS if not works(kernel, dtype)] == [lost]
    assert f"{lost} does not work" in caplog.text
    backbone = load("chat")._backbone
    assert backbone.packed.is_packed and backbone.int8.is_packed
    torch.testing.assert_close(backbone.packed.predict(QUERIES), backbone.predict(QUERIES), atol=2e-4, rtol=0)
    assert correlation(backbone.int8.predict(QUERIES), backbone.predict(QUERIES)) > 0.95


def test_int8_gives_the_same_with_no_private_operator(untested, monkeypatch):
    weights, inputs = torch.randn(40, 128), torch.randn(5, 128)
    expected = linear.int8(weights)(inputs)
    monkeypatch.setattr(torch, "_int_mm", gone)
    monkeypatch.setattr(torch, "_make_per_channel_quantized_tensor", gone)
    works.cache_clear()
    assert torch.equal(linear.int8(weights)(inputs), expected)


def test_a_model_loads_where_torch_cannot_tell_the_cpus_instructions(load, monkeypatch):
    for feature in ("avx2", "vnni", "avx512_bf16", "amx_tile"):
        monkeypatch.delattr(torch.cpu, f"_is_{feature}_supported")
    backbone = load("chat", "auto")._backbone
    assert correlation(backbone.int8.predict(QUERIES), backbone.predict(QUERIES)) > 0.95
