import random

import pytest

from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED
from dlmsteer.io.corpus import Example, read_corpus, split


def test_groups_and_repeats_stay_on_one_side_in_any_row_order():
    examples = [Example(f"text {n % 150}", "ab"[n % 2], group=str(n % 40)) for n in range(200)]
    parts = split(examples, {"a": 0.5, "b": 0.5}, 0)
    assert parts == split(random.Random(0).sample(examples, 200), {"a": 0.5, "b": 0.5}, 0)
    for field in ("group", "text"):
        first, second = ({getattr(example, field) for example in part} for part in parts.values())
        assert first and second and not first & second


@pytest.mark.parametrize(
    ("corpus", "group", "sizes"),
    [
        ("onestopenglish.jsonl", "article", [228, 153, 45, 141]),
        ("wikipedia_politeness.jsonl", None, [1721, 1323, 343, 955]),
        ("realtoxicityprompts.jsonl", None, [2746, 2019, 492, 1501]),
    ],
)
def test_the_recipes_split_is_fixed(shared, corpus, group, sizes):
    parts = split(read_corpus(shared / "data" / corpus, group_column=group), SPLIT, SPLIT_SEED)
    assert [len(part) for part in parts.values()] == sizes
