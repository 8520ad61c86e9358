"""What a user would write without dlmsteer: one greedy draft of each text, in one batch of stock transformers."""

import transformers

from dlmsteer.defaults import DRAFTER
from dlmsteer.models.hardware import pick_device, pick_dtype
from dlmsteer.tasks.rewrite import prompts

_MOST_TOKENS = 96


class StockDrafter:
    def __init__(self):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(DRAFTER, padding_side="left")
        dtype = pick_dtype(None, pick_device("cpu"))
        self._model = transformers.AutoModelForCausalLM.from_pretrained(DRAFTER, dtype=dtype)

    def __call__(self, styles, texts, with_examples=True):
        """The instruction and the examples are our drafter's."""
        chats = []
        for text in texts:
            history, ask = prompts.drafting(styles, text)
            turns = [*(history if with_examples else history[:1]), ("user", ask)]
            chats.append([{"role": role, "content": content} for role, content in turns])
        inputs = self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = self._model.generate(**inputs, do_sample=False, max_new_tokens=_MOST_TOKENS)
        return self._tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
