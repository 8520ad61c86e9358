"""The public functions and classes, which `dlmsteer` exports. docs/python.md is their manual."""

from dlmsteer.api.attributes import attach, fit, fit_activations, load_attribute, logit_bias, logits_processor
from dlmsteer.api.model import Model, load
from dlmsteer.api.results import to_frame
from dlmsteer.api.training import train_rewriter
from dlmsteer.steering.attribute import Attribute
from dlmsteer.steering.base import Control, Steering
from dlmsteer.tasks.base import Event, Result

__all__ = [
    "Attribute",
    "Control",
    "Event",
    "Model",
    "Result",
    "Steering",
    "attach",
    "fit",
    "fit_activations",
    "load",
    "load_attribute",
    "logit_bias",
    "logits_processor",
    "to_frame",
    "train_rewriter",
]
