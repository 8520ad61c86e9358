"""A new small encoder, and a vocabulary of its own."""

from collections.abc import Sequence
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from dlmsteer.training.plans import Plan

_SPECIAL = {
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
    "unk_token": "[UNK]",
}
_WINDOW = 512


def new_tokenizer(texts: Sequence[str], size: int) -> Any:
    """Learn byte-pair merges over the texts' own characters. With `size` 0, every character is a token."""
    backend = Tokenizer(models.BPE(unk_token=_SPECIAL["unk_token"]))
    if all(text == text.lower() for text in texts):  # else a prompt's capitals would be unknown
        backend.normalizer = normalizers.Lowercase()
    scheme = "always" if any(" " in text for text in texts) else "never"
    words = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer, backend.decoder = words, decoders.Metaspace(prepend_scheme=scheme)
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[*_SPECIAL.values()], show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=_WINDOW, **_SPECIAL)


def new_config(tokenizer: Any, plan: Plan, **more: Any) -> Any:
    """Describe a ModernBERT whose every layer sees the whole text."""
    return transformers.ModernBertConfig(
        vocab_size=len(tokenizer),
        hidden_size=plan.width,
        intermediate_size=2 * plan.width,
        num_hidden_layers=plan.depth,
        num_attention_heads=plan.width // 32,
        layer_types=["full_attention"] * plan.depth,
        rope_parameters={
            kind: {"rope_type": "default", "rope_theta": 1000.0} for kind in ("full_attention", "sliding_attention")
        },
        max_position_embeddings=max(_WINDOW, plan.max_length + 2),
        initializer_range=plan.width**-0.5,  # the stock 0.02 suits a wide model, and stalls a narrow one
        classifier_pooling="mean",
        pad_token_id=tokenizer.pad_token_id,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_token_id),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_token_id),
        **more,
    )
