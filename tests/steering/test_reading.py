from types import SimpleNamespace

import torch

from dlmsteer.models.pretrained import Classifier
from dlmsteer.steering import guidance as reading


def test_a_guide_is_bridged_for_a_device_that_lacks_embedding_bag(model, checkpoint, monkeypatch):
    """torch's meta device stands in for MPS."""

    def on_cpu_only(ids, weights, *arguments, **options):
        if not weights.is_cpu:
            raise NotImplementedError("aten::_embedding_bag")
        return torch.nn.functional.embedding_bag(ids, weights, *arguments, **options)

    monkeypatch.setattr(reading, "embedding_bag", on_cpu_only)
    own = model._backbone
    backbone = SimpleNamespace(vocabulary=own.vocabulary, dtype=own.dtype, width=own.width, device="meta")
    reader = reading.Reader(Classifier(str(checkpoint("foreign-classifier")), "cpu", fast=False), backbone)
    assert (reader.embeddings.device.type, len(reader.embeddings)) == ("meta", own.width)
