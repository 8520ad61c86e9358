import pytest
import torch

from dlmsteer.models.hardware import cpu_has
from dlmsteer.models.kernels import linear

pytestmark = [
    pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="this CPU has no AVX2"),
    pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor"),
]


@pytest.fixture(params=[False, True], ids=["AVX2", "VNNI"])
def either_cpu(request, monkeypatch):
    if request.param and not cpu_has("vnni"):
        pytest.skip("this CPU has no VNNI")
    monkeypatch.setattr(linear, "cpu_has", lambda feature: request.param)


def test_it_does_not_overflow_on_the_largest_values(either_cpu):
    spike = torch.eye(64)[:1]  # once rotated, all of its values are equal
    assert linear.int8(spike.expand(8, -1))(spike.expand(3, -1)).flatten().tolist() == pytest.approx([1] * 24, rel=0.01)


def test_a_product_of_nothing_is_nothing(either_cpu):
    assert not linear.int8(torch.randn(8, 64))(torch.zeros(2, 64)).any()


@pytest.mark.parametrize("tokens", [1, 3, 5, 70])
@pytest.mark.parametrize("kernel", [linear.unpacked, linear.laid_out, linear._plain])
@pytest.mark.parametrize("outputs", [40, 300])
def test_each_kernel_sums_exactly(monkeypatch, kernel, tokens, outputs):
    monkeypatch.setattr(linear, "_CACHED_BYTES", 128 * 256)  # so that 300 outputs are three parts
    monkeypatch.setattr(linear, "_LAID_OUT_ROWS", 128)
    weights, inputs = torch.randint(-64, 65, (outputs, 256)), torch.randint(-127, 128, (1, tokens, 256))
    scales = torch.rand(outputs)
    assert torch.equal(kernel(weights.char(), scales)(inputs.float()), (inputs @ weights.T).float() * scales)
