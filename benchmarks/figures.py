"""Figures with their 95% bootstrap intervals."""

import random
from statistics import mean


def interval(measure, rows, digits=1):
    rng = random.Random(0)
    resampled = sorted(measure(rng.choices(rows, k=len(rows))) for _ in range(200))
    return f"{measure(rows):.{digits}f} ({resampled[5]:.{digits}f}–{resampled[-6]:.{digits}f})"


def share(values):
    return interval(lambda rows: 100 * mean(rows), [float(value) for value in values])
