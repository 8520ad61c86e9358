"""Which instructions this processor has, and which of torch's private kernels work on it."""

import logging
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from dlmsteer.errors import first_line

Product = Callable[[Tensor], Tensor]


def cpu_has(feature: str) -> bool:
    """Ask torch's private test for a set of instructions. If the test has gone, we do without them."""
    return getattr(torch.cpu, f"_is_{feature}_supported", lambda: False)()


@cache
def works(kernel: Callable[..., Product], dtype: torch.dtype) -> bool:
    """Say whether a kernel for weights of `dtype` gives the plain product. Each is tested apart, and so fails alone."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(-63, 64, (48, 128), generator=generator)
    inputs = torch.randint(-127, 128, (1, 9, 128), generator=generator)
    scales = [torch.ones(48)] if dtype == torch.int8 else []
    computed_in = torch.float32 if dtype == torch.int8 else dtype
    try:
        with warnings.catch_warnings(action="ignore"):  # torch has deprecated the tensor type of FBGEMM's int8
            found = kernel(weights.to(dtype), *scales)(inputs.to(computed_in))
        if not found.allclose((inputs @ weights.T).to(computed_in), rtol=torch.finfo(computed_in).eps):
            raise ArithmeticError("Its product is wrong.")
    except Exception as error:  # a private operator may go or change in any way
        message = "The CPU kernel %s does not work in torch %s, so a slower one runs. %s"
        logging.getLogger("dlmsteer").warning(message, kernel.__name__, torch.__version__, first_line(error))
        return False
    return True
