import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlmsteer import InputError
from dlmsteer.config import Config
from dlmsteer.engine.timed import Clock, next_times
from dlmsteer.steering.tta import POLICIES, normalise

PROMPT = [0.0, 99.0]  # the importance of two positions that are not editable


def allocate(importance, *, t=40, step=0, before=None, seed=0, **settings):
    """Return the timesteps of the editable positions, out of T = 100."""
    values = torch.tensor([[*PROMPT, *importance]])
    editable = torch.arange(values.shape[1])[None] >= len(PROMPT)
    earlier = torch.tensor([[0, 0, *(before or [100] * len(importance))]]) / 100
    chance = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed))
    clock = Clock(step, 1, t / 100, 100, 0)
    times = next_times(Config(**settings), clock, earlier, editable, normalise(values, editable), chance)
    return [round(100 * time, 3) for time in times[editable].tolist()]


def test_adaptive_matches_worked_values():
    # ĝ = 0, 0.25, 1, so t_i = 0.6 · 40 + 0.4 · (1 − ĝ) · 40
    assert allocate([1.0, 2.0, 5.0], allocation="adaptive") == [40, 36, 24]
    assert allocate([1.0, 2.0, 5.0], allocation="adaptive", allocation_alpha=0) == [40, 30, 1]


def test_alpha_one_is_constant():
    assert allocate([1.0, 2.0, 5.0], allocation="adaptive", allocation_alpha=1) == allocate([1.0, 2.0, 5.0]) == [40] * 3


def test_linear_counts_generated_positions_only():
    assert allocate([0.0] * 4, allocation="linear") == [1, 13, 26, 40]
    assert allocate([0.0] * 4, allocation="linear-reverse") == [40, 26, 13, 1]


def test_shuffled_deals_the_adaptive_timesteps_in_another_order():
    importance = [float(i) for i in range(8)]
    adaptive, shuffled = (allocate(importance, allocation=name) for name in ("adaptive", "shuffled"))
    assert sorted(shuffled) == sorted(adaptive)
    assert adaptive != shuffled != allocate(importance, allocation="shuffled", seed=1)


@given(st.sampled_from(sorted(POLICIES)), st.integers(0, 100), st.integers(1, 4), st.sampled_from([0.0, 3.0]))
def test_equal_gradients_and_lone_tokens_stay_in_range(policy, t, length, value):
    assert all(1 <= each <= 99 for each in allocate([value] * length, t=t, allocation=policy))


def test_warm_up_is_constant():
    assert allocate([1.0, 5.0], step=1, allocation="adaptive", allocation_warmup=2) == [40, 40]
    assert allocate([1.0, 5.0], step=2, allocation="adaptive", allocation_warmup=2) == [40, 24]


@pytest.mark.parametrize(("monotone", "expected"), [(False, [18, 30]), (True, [18, 24])])
def test_the_monotone_rule_never_raises_a_timestep(monotone, expected):
    assert allocate([5.0, 1.0], t=30, before=[40, 24], allocation="adaptive", monotone=monotone) == expected


def test_users_pass_their_own_policy():
    assert allocate([0.0] * 3, allocation=lambda now: now.t * now.place**2) == [1, 10, 40]
    with pytest.raises(InputError, match="must return a tensor"):
        allocate([0.0], allocation=lambda now: now.t)


def test_the_authors_timesteps_are_whole_and_one_lower():
    # t_i = 41, 36.9 and 24.6
    assert allocate([1.0, 2.0, 5.0], t=41, allocation="adaptive", tta_details=True) == [40, 35, 23]
    assert allocate([1.0, 5.0], t=1, allocation="adaptive", tta_details=True) == [0, 0]
