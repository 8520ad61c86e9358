"""How well a guide reads noisy molecules: python -m benchmarks.molecule_guide GUIDE DENOISER QM9_QED.jsonl

The three come from `recipes/cpu/molecules.toml`. The molecules are from the test part, half of them of high QED.
"""

import sys
from pathlib import Path

import torch

from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED
from dlmsteer.io.corpus import read_corpus, split
from dlmsteer.models.loading import load_backbone, load_vocabulary
from dlmsteer.models.pretrained import Classifier
from dlmsteer.training.denoiser import redrawn

BINS, EACH_CLASS, TIMES = "low,0.554,high", 1000, (0.0, 0.1, 0.25, 0.5, 0.75, 0.9)


def main() -> None:
    guide_name, denoiser_name, corpus = sys.argv[1:]
    guide, denoiser = Classifier(guide_name, "cpu"), load_backbone(load_vocabulary(denoiser_name), device="cpu")
    test = split(read_corpus(Path(corpus), bins=BINS), SPLIT, SPLIT_SEED)["test"]
    by_class = [[each.text for each in test if each.label == label][:EACH_CLASS] for label in ("low", "high")]
    is_high = torch.tensor([False] * len(by_class[0]) + [True] * len(by_class[1]))
    molecules = [torch.tensor(ids) for texts in by_class for ids in denoiser.vocabulary.encode_all(texts)]
    (opening, closing), choices = denoiser.vocabulary.frame, torch.tensor(denoiser.allowed_ids)
    torch.manual_seed(0)
    for time in TIMES:
        noisy = [[*opening, *redrawn(ids, torch.tensor(time), choices).tolist(), *closing] for ids in molecules]
        chances = guide.encoded_logits({"input_ids": noisy}).softmax(dim=1)[:, guide.labels.index("high")]
        hits = (chances > 1 / len(guide.labels)) == is_high  # it was trained with its classes weighted equally
        print(f"t/T = {time}: {hits.float().mean():.1%} of {len(hits)}")


if __name__ == "__main__":
    main()
