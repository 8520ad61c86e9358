"""Steer diffusion language models toward a reading level, tone, sentiment or safety level.

The names exported here are the public API. They load on first use, so that importing the package is instant.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dlmsteer.errors import InputError, SteeringWarning
from dlmsteer.memory import limit_kernel_caches

if TYPE_CHECKING:
    from dlmsteer.api import *  # noqa: F403
    from dlmsteer.evaluation.evaluate import evaluate
    from dlmsteer.evaluation.recipes.experiment import experiment

__all__ = [  # noqa: F405
    "Attribute",
    "Comparison",
    "Control",
    "Event",
    "InputError",
    "Model",
    "Result",
    "Steering",
    "SteeringWarning",
    "Stream",
    "attach",
    "evaluate",
    "experiment",
    "fit",
    "fit_activations",
    "load",
    "load_attribute",
    "logit_bias",
    "logits_processor",
    "to_frame",
    "train_rewriter",
]

limit_kernel_caches()
# transformers imports torchao wherever it is installed, and that import logs what no user can act on.
logging.getLogger("torchao").addFilter(lambda record: record.levelno >= logging.ERROR)
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dlmsteer' has no attribute {name!r}")
    modules = {"evaluate": "evaluation.evaluate", "experiment": "evaluation.recipes.experiment"}
    return getattr(import_module(f"dlmsteer.{modules.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
