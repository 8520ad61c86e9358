"""Which instructions this processor has."""

import torch


def cpu_has(feature: str) -> bool:
    """Ask torch's private test for a set of instructions. If the test has gone, we do without them."""
    return getattr(torch.cpu, f"_is_{feature}_supported", lambda: False)()
