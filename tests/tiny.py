"""Tiny random checkpoints in each supported format, with one small byte-level tokenizer."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from dlmsteer.models.families.rewriter import Adapter, LowRank
from tests.models import tiny_families

GOOD = [
    "The food was great and the staff were lovely.",
    "What a great place, thank you so much!",
    "I love it. Lovely people, great prices.",
    "A wonderful day with a happy ending.",
]
BAD = [
    "The food was awful and the staff were rude.",
    "What an awful place, never again!",
    "I hate it. Rude people, awful prices.",
    "A terrible day with a sad ending.",
]
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[MASK]", "<|end|>", "<|start|>", "<|eot_id|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPARE_LOGITS = 5
CONVERTED = {"mdlm": "a2d-qwen2", "bd3lm": "a2d-qwen3", "sdar": "sdar"}


def tokenizer(*, chat=False, texts=GOOD + BAD):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    if not chat:
        backend.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
        )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, mask_token="[MASK]", pad_token="[PAD]", eos_token="<|end|>"
    )
    wrapped.add_tokens(["[unused0]"])
    wrapped.chat_template = TEMPLATE if chat else None
    return wrapped


def shape(tokens):
    return {
        "vocab_size": len(tokens) + SPARE_LOGITS,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "pad_token_id": 1,
        "bos_token_id": 0,
        "eos_token_id": 4,
    }


def randomised(model):
    """Weights large enough that predictions depend strongly on context, and near ties are rare."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def save(kind, folder):
    tokens = tokenizer(chat=kind in ("llada", "dream", "chatbert", "chat", *CONVERTED, *tiny_families.SAVERS))
    tokens.save_pretrained(folder)
    if kind in tiny_families.SAVERS:
        tiny_families.SAVERS[kind](shape(tokens), folder)
    elif kind in ("modernbert", "chatbert"):
        config = transformers.ModernBertConfig(**shape(tokens), local_attention=8, cls_token_id=0, sep_token_id=2)
        randomised(transformers.ModernBertForMaskedLM(config)).save_pretrained(folder)
    elif kind == "roberta":
        randomised(transformers.RobertaForMaskedLM(transformers.RobertaConfig(**shape(tokens)))).save_pretrained(folder)
    elif kind in ("classifier", "foreign-classifier"):
        if kind == "foreign-classifier":
            tokens = tokenizer(texts=["a wholly other vocabulary, with great and awful in it"])
            tokens.save_pretrained(folder)
        config = transformers.RobertaConfig(**shape(tokens), id2label={0: "negative", 1: "neutral", 2: "positive"})
        randomised(transformers.RobertaForSequenceClassification(config)).save_pretrained(folder)
    elif kind in CONVERTED:
        size = shape(tokens) | {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": False}
        stock = transformers.AutoConfig.for_model("qwen2" if kind == "mdlm" else "qwen3", **size)
        randomised(transformers.AutoModelForCausalLM.from_config(stock)).save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(size | {"model_type": CONVERTED[kind], "rope_theta": 1e6}))
    elif kind in ("causal", "chat"):
        randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape(tokens)))).save_pretrained(folder)
    elif kind == "dream":
        config = transformers.Qwen2Config(**shape(tokens), num_key_value_heads=2)
        randomised(transformers.Qwen2ForCausalLM(config)).save_pretrained(folder)
        foreign = {"model_type": "Dream", "mask_token_id": 3, "auto_map": {"AutoModel": "modeling_dream.DreamModel"}}
        (folder / "config.json").write_text(json.dumps(config.to_dict() | foreign))
    else:
        save_llada(shape(tokens), folder, 3)
    return folder


def save_adapter(base, folder, styles):
    """Write a rewriter whose adapter changes nothing."""
    unchanged = LowRank(down=torch.zeros(1, 32), up=torch.zeros(32, 1))
    Adapter(str(base), None, styles, {"head.dense": unchanged}).save_pretrained(folder)
    return folder


def save_llada(size, folder, mask_id):
    names = {
        "model.embed_tokens": "wte",
        "model.norm": "ln_f",
        "lm_head": "ff_out",
        "model.layers": "blocks",
        "post_attention_layernorm": "ff_norm",
        "input_layernorm": "attn_norm",
        "self_attn.o_proj": "attn_out",
        "self_attn.": "",
        "mlp.gate_proj": "ff_proj",
        "mlp.up_proj": "up_proj",
        "mlp.down_proj": "ff_out",
    }
    weights = randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**size))).state_dict()
    renamed = {"model.transformer." + re.sub("|".join(names), lambda m: names[m[0]], k): v for k, v in weights.items()}
    save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "model_type": "llada",
        "auto_map": {"AutoModel": "modeling_llada.LLaDAModelLM"},
        "vocab_size": size["vocab_size"],
        "d_model": size["hidden_size"],
        "mlp_hidden_size": size["intermediate_size"],
        "n_layers": size["num_hidden_layers"],
        "n_heads": size["num_attention_heads"],
        "n_kv_heads": size["num_attention_heads"],
        "max_sequence_length": size["max_position_embeddings"],
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "weight_tying": False,
        "eos_token_id": size["eos_token_id"],
        "mask_token_id": mask_id,
    }
    (folder / "config.json").write_text(json.dumps(config))
