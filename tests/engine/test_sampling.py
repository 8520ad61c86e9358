import pytest
import torch

from dlmsteer.config import Config
from dlmsteer.engine.sampling import confidence_of, derive_keys, sample_tokens, sequence_key, top_k_per_sequence

CHANCES = torch.tensor([0.05, 0.5, 0.0, 0.3, 0.15])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, CHANCES == 0.5),
        ({"temperature": 1e-45}, CHANCES == 0.5),
        ({"top_k": 2}, CHANCES * (CHANCES >= 0.3)),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.9}, CHANCES * (CHANCES >= 0.15)),
        ({"top_p": 0}, CHANCES == 0.5),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    keys = derive_keys(sequence_key((0, 0, 0)), torch.arange(40_000))
    shares = sample_tokens(CHANCES.log().expand(len(keys), -1), Config(**settings), keys).bincount(minlength=5) / len(
        keys
    )
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.01, rtol=0)
    assert not shares[weights == 0].any()


@pytest.mark.parametrize(("top_p", "top_k", "least"), [(1, 0, 0.05), (0.9, 0, 0.15), (0.6, 0, 0.3), (0.6, 4, 0.3)])
def test_draws_span_a_vocabulary_of_several_groups(top_p, top_k, least):
    ids, keys = torch.tensor([0, 255, 300, 256, 519]), derive_keys(sequence_key((0, 0, 0)), torch.arange(8000))
    logits = torch.zeros(520).index_put((ids,), CHANCES).log().expand(len(keys), -1)
    shares = sample_tokens(logits, Config(top_p=top_p, top_k=top_k), keys).bincount(minlength=520)[ids] / len(keys)
    weights = CHANCES * (least <= CHANCES)
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.02, rtol=0)
    assert shares.sum() == pytest.approx(1)


def test_keys_are_splitmix64():
    assert derive_keys(torch.tensor([0]), torch.tensor([0])).item() % 2**64 == 0xE220A8397B1DCDAF


@pytest.mark.parametrize(("order", "best"), [("confidence", 0), ("margin", 1), ("entropy", 2)])
def test_each_order_prefers_its_own_position(order, best):
    chances = torch.tensor([[0.6, 0.3, 0.05, 0.05], [0.55, 0.15, 0.15, 0.15], [0.5, 0.5, 0, 0]])
    assert confidence_of(chances.log(), order, torch.arange(3)).argmax() == best


def test_each_sequence_gives_its_own_most_confident_positions():
    confidence = torch.tensor([0.1, 0.9, 0.5, 0.2, 0.2, 0.3])
    assert top_k_per_sequence(confidence, lengths=[3, 2, 1], k=[2, 1, 4]).tolist() == [1, 2, 3, 5]
