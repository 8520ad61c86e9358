"""How a classifier reads a denoiser's text: as soft embeddings for gradients, or as real tokens for scores."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from dlmsteer.kernels.int8_weights import Int8Weights
from dlmsteer.kernels.packed_copy import packed_copy
from dlmsteer.kernels.tensors import true_indexes
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.classifier import Classifier
from dlmsteer.models.hardware import trainable_attention
from dlmsteer.models.vocabulary import Vocabulary


class Reader:
    """A classifier, fitted to a backbone's vocabulary, device and dtype. Of too long a text it reads the end."""

    def __init__(self, classifier: Classifier, backbone: Backbone) -> None:
        self.classifier, self._source = classifier, backbone.vocabulary
        self._own = Vocabulary(classifier.tokenizer, classifier.name)
        self._shared = self._own.fingerprint == self._source.fingerprint
        self._opening, self._closing = self._own.frame
        self._room = classifier.tokenizer.model_max_length - len(self._opening) - len(self._closing)
        bridge = None if self._shared else self._bridge(backbone.dtype).to(backbone.device)
        self._model = classifier.model.to(backbone.device, backbone.dtype)
        self._weights = self._model.get_input_embeddings().weight
        self.cues: dict[str, Tensor] = {}  # by target, kept for `Guidance.cues`
        matrix = self._weights if bridge is None else bridge
        self.embeddings = pad(matrix, (0, 0, 0, backbone.width - len(matrix)))  # [the denoiser's vocab, hidden]

    def _bridge(self, dtype: torch.dtype) -> Tensor:
        """Embed each of the denoiser's tokens as the mean of the classifier's embeddings for its text."""
        pieces = self._own.encode_all(self._source.texts)
        ids, ends = list(chain.from_iterable(pieces)), [0, *accumulate(map(len, pieces))]
        weights = self.classifier.model.get_input_embeddings().weight.to("cpu", dtype)  # MPS may lack the operator
        return embedding_bag(torch.tensor(ids), weights, torch.tensor(ends[:-1]), mode="mean")

    def soft_logits(self, embeddings: Tensor, readable: Tensor) -> Tensor:
        """Classify the `readable` [rows, length] ones of `embeddings` [rows, length, hidden], differentiably."""
        readable = readable & (readable.flip(1).cumsum(dim=1).flip(1) <= self._room)
        opening, closing = (self._weights[ids].expand(len(readable), -1, -1) for ids in (self._opening, self._closing))
        columns, attention = true_indexes(pad(readable, (len(self._opening), len(self._closing)), value=True))
        inputs = torch.cat([opening, embeddings, closing], dim=1)
        inputs = inputs.gather(1, columns[:, :, None].expand(-1, -1, inputs.shape[2]))
        return self._model(inputs_embeds=inputs, attention_mask=attention.long()).logits.float()

    def hard_logits(self, texts: Sequence[Sequence[int]], *, int8: bool = False) -> Tensor:
        """Classify texts of the denoiser's tokens. Under another tokenizer they are spelt out and encoded again."""
        if not self._shared:
            texts = self._own.encode_all([self._source.decode(text).strip() for text in texts])
        ids = [[*self._opening, *text[-self._room :], *self._closing] for text in texts]
        return (self._int8 if int8 else self.classifier).encoded_logits({"input_ids": ids}).to(self.embeddings.device)

    @cached_property
    def _int8(self) -> Classifier:
        packed = copy(self.classifier)
        packed.model = packed_copy(self._model, Int8Weights())
        return packed

    def leanings(self, texts: Tensor, objective: Callable[[Tensor], Tensor]) -> Tensor:
        """Return what each token adds to the `objective` of the logits, by its mean gradient over `texts`."""
        with torch.enable_grad(), trainable_attention(texts.device):
            embeddings = self.embeddings[texts].requires_grad_()
            total = objective(self.soft_logits(embeddings, torch.ones_like(texts, dtype=torch.bool))).sum()
            return (self.embeddings @ torch.autograd.grad(total, embeddings)[0].mean(dim=(0, 1))).float()
