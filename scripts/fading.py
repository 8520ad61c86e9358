"""Watch a guided edit fade, and then hold: python scripts/fading.py

A classifier guides the first draft of each text toward a negative sentiment, and is then switched off. The model
revises the draft: it masks tokens and writes them again. Constant allocation masks all alike, so the guide's words
are lost. TTA-Diffusion's adaptive allocation masks less often the tokens that matter to the classifier. The last run
is the control: it deals those same timesteps to the tokens at random.
"""

from statistics import fmean

import dlmsteer

GUIDE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english=negative"
OPENINGS = ["The hotel", "The film", "The soup", "Our holiday", "The concert", "The garden", "My new bike", "The book"]
SAMPLES = 3
REVISIONS = 6
ALLOCATIONS = {
    "constant": {},
    "adaptive": {"allocation_alpha": 0.0},  # the most important token gets no noise at all
    "shuffled": {"allocation_alpha": 0.0},
}


def revise(model: dlmsteer.Model, allocation: str) -> list[dlmsteer.Result]:
    """Return each text with its frames: the guided draft, and then one for each unguided revision."""
    return model.generate(
        OPENINGS,
        samples=SAMPLES,
        max_new_tokens=10,
        guide=GUIDE,
        guide_end=0.99 / (REVISIONS + 1),  # the draft's share of the run
        revisions=REVISIONS,
        time_start=0.8,
        allocation=allocation,
        trace=True,
        **ALLOCATIONS[allocation],
    )


def main() -> None:
    model = dlmsteer.load()
    runs = {allocation: revise(model, allocation) for allocation in ALLOCATIONS}

    # The example is the text that constant allocation harms most. The means below are over all texts.
    losses = [result.frames[0].confidence - result.frames[-1].confidence for result in runs["constant"]]
    example = losses.index(max(losses))
    for allocation in ("constant", "adaptive"):
        result = runs[allocation][example]
        print(f"\nThe text that fades most, under {allocation} allocation, with P(negative):")
        for number, frame in enumerate(result.frames):
            print(f"  {number}  {frame.confidence:.2f}  {result.input}{''.join(frame.tokens)}".replace("\n", " "))

    print(f"\nMean P(negative) of all {len(losses)} texts, from the draft to the last revision:")
    for allocation, results in runs.items():
        means = [fmean(result.frames[number].confidence for result in results) for number in range(REVISIONS + 1)]
        print(f"  {allocation:9}", "  ".join(f"{mean:.2f}" for mean in means))


if __name__ == "__main__":
    main()
