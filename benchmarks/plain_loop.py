"""DLM-SWAI §3.3 with no tuning: the tests' oracle and the speed benchmark's baseline.

Every step runs the whole model with logits at every position, takes two softmaxes and samples at every position
of the block. It shares no code with the package's sampler.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def plain_loop(
    module: torch.nn.Module,
    prompts: list[list[int]],
    bias: Tensor,
    *,
    mask_id: int,
    length: int,
    steps: int,
    block: int | None = None,
    temperature: float = 1.0,
    suffix: Sequence[int] = (),
    shift: int = 0,
) -> Tensor:
    """Return the new tokens, [prompts, length].

    `bias` [vocab] is -inf at banned ids, and `steps` are per block. The `suffix` follows the masks in every pass.
    `shift` is 1 for a model such as Dream, whose logits for a token stand at the position before it.
    """
    width = max(map(len, prompts))
    text = torch.tensor([[mask_id] * (width - len(prompt)) + prompt for prompt in prompts])  # padded on the left
    real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    ending = torch.tensor([list(suffix)] * len(prompts), dtype=torch.long)
    times = [1 - 0.999 * step / steps for step in range(steps + 1)]
    while text.shape[1] < width + length:
        # Append a block of masks.
        start = text.shape[1]
        size = min(block or length, width + length - start)
        text = torch.cat([text, torch.full((len(prompts), size), mask_id)], dim=1)
        attention = torch.nn.functional.pad(real, (0, text.shape[1] + len(suffix) - width), value=1)
        positions = (attention.cumsum(dim=1) - 1).clamp(min=0)
        for step in range(steps):
            masked = text[:, start:] == mask_id  # [prompts, size]
            if not masked.any():
                break
            logits = module(torch.cat([text, ending], dim=1), attention_mask=attention, position_ids=positions).logits
            logits = logits[:, start - shift : start + size - shift].float() + bias  # [prompts, size, vocab]
            confidence = logits.softmax(dim=-1).amax(dim=-1).masked_fill(~masked, -1)
            if temperature:
                sampled = (logits / temperature).softmax(dim=-1).flatten(0, 1).multinomial(1).view_as(masked)
            else:
                sampled = logits.argmax(dim=-1)
            # Commit the most confident positions, as many as the schedule says.
            for sequence in range(len(prompts)):
                left = int(masked[sequence].sum())
                count = left if step == steps - 1 else max(1, int(left * (1 - times[step + 1] / times[step])))
                best = confidence[sequence].argsort(descending=True, stable=True)[:count]
                text[sequence, start + best] = sampled[sequence, best]
    return text[:, width:]
