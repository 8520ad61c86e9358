"""Timing a call, and one method within it."""

import time
from unittest.mock import patch


def seconds(work, *arguments, **keywords):
    start = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - start


def time_with_share(work, owner, method):
    """Return the seconds that `work()` takes, and what `owner.method` adds to the rest of them, as a share.

    That share is clocked directly, because it is smaller than the noise between two runs.
    """
    original, spent = getattr(owner, method), []

    def clocked(*arguments, **options):
        start = time.perf_counter()
        result = original(*arguments, **options)
        spent.append(time.perf_counter() - start)
        return result

    with patch.object(owner, method, clocked):
        start = time.perf_counter()
        work()
        elapsed = time.perf_counter() - start
    return elapsed, sum(spent) / (elapsed - sum(spent))
