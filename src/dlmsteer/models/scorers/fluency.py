"""How likely a causal language model finds a text."""

from collections.abc import Sequence

import torch
import transformers
from torch.nn.functional import cross_entropy

from dlmsteer.models.pretrained import forward_all, load_pretrained


class Perplexity:
    def __init__(self, name: str, device: str | None) -> None:
        self._tokenizer, self._model = load_pretrained(transformers.AutoModelForCausalLM, name, device)

    def __call__(self, contexts: Sequence[str], texts: Sequence[str]) -> list[tuple[float, int]]:
        """Return each text's summed negative log-likelihood given its context, and its number of tokens."""
        tokenizer, window = self._tokenizer, self._tokenizer.model_max_length
        start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
        pieces = []  # each is an owner, its ids, and how many of them at the end are scored
        for owner, (context, text) in enumerate(zip(contexts, texts, strict=True)):
            whole = tokenizer(context + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            given = sum(end <= len(context) for _, end in whole["offset_mapping"])
            ids = whole["input_ids"] if given else [start, *whole["input_ids"]]
            for first in range(max(given, 1), len(ids), window // 2):  # long texts keep half a window of context
                last = min(first + window // 2, len(ids))
                pieces.append((owner, ids[max(0, last - window) : last], last - first))
        totals = [(0.0, 0)] * len(texts)
        for rows, output in forward_all(tokenizer, self._model, {"input_ids": [ids for _, ids, _ in pieces]}):
            for (owner, ids, count), logits in zip((pieces[row] for row in rows), output.logits, strict=True):
                truth = torch.tensor(ids[-count:], device=logits.device)
                loss = cross_entropy(logits[len(ids) - count - 1 : len(ids) - 1].float(), truth, reduction="sum")
                totals[owner] = totals[owner][0] + loss.item(), totals[owner][1] + count
        return totals
