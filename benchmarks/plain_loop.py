"""DLM-SWAI §3.3 with no tuning: the tests' oracle and the speed benchmark's baseline.

Every step runs the whole model with logits at every position, takes two softmaxes and draws at every position
of the block. It shares no code with the package's sampler.
"""

import torch


@torch.no_grad()
def plain_loop(module, prompts, bias, *, mask_id, length, steps, block=None, temperature=1.0, suffix=(), shift=0):
    """Return the new tokens, [prompts, length]. `bias` [vocab] is -inf at banned ids; `steps` are per block."""
    width = max(map(len, prompts))
    text = torch.tensor([[mask_id] * (width - len(prompt)) + prompt for prompt in prompts])
    real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    ending = torch.tensor([list(suffix)] * len(prompts), dtype=torch.long)
    times = [1 - 0.999 * step / steps for step in range(steps + 1)]
    while text.shape[1] < width + length:
        start = text.shape[1]
        size = min(block or length, width + length - start)
        text = torch.cat([text, torch.full((len(prompts), size), mask_id)], dim=1)
        attention = torch.nn.functional.pad(real, (0, text.shape[1] + len(suffix) - width), value=1)
        positions = (attention.cumsum(dim=1) - 1).clamp(min=0)
        for step in range(steps):
            masked = text[:, start:] == mask_id
            if not masked.any():
                break
            logits = module(torch.cat([text, ending], dim=1), attention_mask=attention, position_ids=positions).logits
            logits = logits[:, start - shift : start + size - shift].float() + bias
            confidence = logits.softmax(dim=-1).amax(dim=-1).masked_fill(~masked, -1)
            if temperature:
                drawn = (logits / temperature).softmax(dim=-1).flatten(0, 1).multinomial(1).view_as(masked)
            else:
                drawn = logits.argmax(dim=-1)
            for row in range(len(prompts)):
                left = int(masked[row].sum())
                count = left if step == steps - 1 else max(1, int(left * (1 - times[step + 1] / times[step])))
                best = confidence[row].argsort(descending=True, stable=True)[:count]
                text[row, start + best] = drawn[row, best]
    return text[:, width:]
