"""Causal models, and diffusion models that are causal between blocks."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import dlmsteer
from dlmsteer import InputError
from dlmsteer.models.families.causal import CACHED_TYPES
from dlmsteer.models.kernels.cache import Query
from tests import tiny

PROMPTS = ["I", "The food was great and the staff were lovely. What a", "The food was great and the"]
SMALL = {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5, "moe_intermediate_size": 8, "num_experts": 8}
# From the modelling code of dllm (ca176752) and SDAR (c2041a8), for our tiny checkpoints and the tokens 10 to 49.
UPSTREAM = json.loads((Path(__file__).parent / "upstream_logits.json").read_text())


def greedy(stock, tokens, length):
    written = stock.generate(
        torch.tensor([tokens]), max_new_tokens=length, do_sample=False, suppress_tokens=stock.banned
    )
    return written[0, len(tokens) :].tolist()


@pytest.mark.parametrize("kind", [*CACHED_TYPES, "bloom", "gemma2", "mamba", "opt"])
def test_greedy_text_is_that_of_transformers_alone_and_in_a_batch(kind, tmp_path):
    tokens = tiny.tokenizer(chat=True)
    known = transformers.AutoConfig.for_model(kind).to_dict()
    size = tiny.shape(tokens) | {name: value for name, value in SMALL.items() if name in known}
    config = transformers.AutoConfig.for_model(kind, **size)
    stock = tiny.randomised(transformers.AutoModelForCausalLM.from_config(config)).eval()
    stock.save_pretrained(tmp_path)
    tokens.save_pretrained(tmp_path)
    model = dlmsteer.load(tmp_path, device="cpu", dtype="float32")
    backbone = model._backbone
    stock.banned = sorted(set(range(backbone.width)) - set(backbone.allowed_ids) | backbone.stop_ids)
    expected = [tokens.decode(greedy(stock, tokens.encode(prompt), 10)) for prompt in PROMPTS]
    for batch_size in (3, 1):
        results = model.generate(
            PROMPTS, chat=False, temperature=0, min_new_tokens=10, max_new_tokens=10, batch_size=batch_size
        )
        assert [result.text for result in results] == expected
    assert backbone.can_cache == (kind in CACHED_TYPES)


@pytest.mark.slow
def test_the_same_through_a_real_models_chat_template():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Name a colour."}]
    stock = transformers.pipeline("text-generation", name, dtype="float32", device="cpu")
    [expected] = stock(messages, max_new_tokens=12, do_sample=False)
    results = dlmsteer.load(name, device="cpu", dtype="float32").generate(
        [messages, "Tell me about the harbour at night."], temperature=0, max_new_tokens=12
    )
    assert results[0].text == expected["generated_text"][-1]["content"].strip()


@pytest.mark.parametrize("kind", tiny.CONVERTED)
def test_logits_match_the_upstream_code(load_tiny, kind):
    backbone, tokens, columns = load_tiny(kind)._backbone, torch.arange(10, 50)[None], torch.tensor([0, 5, 31, 39])
    packed = backbone.predict([Query(tokens[0].tolist(), columns.tolist(), range(40))])
    for logits in (packed, backbone.logits(tokens, tokens > 0, columns * 0, columns)):
        torch.testing.assert_close(logits[:, :4], torch.tensor(UPSTREAM[kind]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["chat", "sdar", "bd3lm"])
def test_the_cache_is_exact_and_spares_a_shared_opening(checkpoint, mood, monkeypatch, kind):
    model = dlmsteer.load(checkpoint(kind), device="cpu", dtype="float32")
    options = {"steer": mood["good"], "system": "Be kind. " * 6, "min_new_tokens": 37, "max_new_tokens": 37}
    uncached = model.generate(PROMPTS, cache=False, **options)
    passes, predict = [], model._backbone.predict
    monkeypatch.setattr(model._backbone, "predict", lambda queries: passes.append(queries[0]) or predict(queries))
    assert model.generate(PROMPTS, batch_size=1, **options) == uncached
    block = model._backbone.block
    assert passes[0].computed[0] == 0 < passes[37].computed[0]
    assert max(len(query.computed) for query in passes[1:37]) <= 2 * block
    assert all(len(query.tokens) % block == 0 for query in passes)


def test_every_method_steers_a_causal_model(load_tiny, mood, checkpoint):
    model = load_tiny("chat")

    def text(**options):
        return model.generate("The food", min_new_tokens=16, max_new_tokens=16, **options)[0].text

    directions = dlmsteer.fit_activations({"good": tiny.GOOD, "bad": tiny.BAD}, model)
    steered = [text(steer=each) for each in (None, mood["bad"], directions["bad"].at(3), "prompt:sentiment=negative")]
    assert len({*steered, text(guide=f"{checkpoint('classifier')}=positive@9")}) == 5
    assert text() == steered[0]  # the shifted rows left nothing in the shared cache
    word = max(filter(str.isalpha, steered[1].split()), key=len)
    assert word not in text(steer=mood["bad"], ban=word).split()
    assert load_tiny("causal").generate("", min_new_tokens=2, max_new_tokens=2)[0].error is None


def test_a_table_names_its_class_to_a_causal_chat_model(load_tiny, mood):
    def read(steer, **options):
        return next(load_tiny("chat").stream("Hi", steer=steer, **options)).prompt_tokens

    assert read(mood["bad"]) == read("prompt:=bad") == read([mood["bad"], "prompt:=bad"]) > read(None)
    assert read(mood["bad"], instruct=False) == read(mood["bad"], preset="paper") == read(-mood["bad"]) == read(None)


def test_what_needs_two_way_attention_is_refused(load_tiny, checkpoint, tmp_path):
    with pytest.raises(InputError, match="cannot see the text after a gap"):
        load_tiny("chat").infill("The ___ day")
    with pytest.raises(InputError, match="one token at a time .* no use for revisions"):
        load_tiny("chat").generate("I", revisions=1)
    with pytest.raises(InputError, match="mdlm or as bd3lm"):
        dlmsteer.load(shutil.copytree(checkpoint("mdlm"), tmp_path / "unnamed"))


def test_the_logits_processor_works_in_diffusion_gemmas_own_generate(tmp_path):
    tokens = tiny.tokenizer()
    text = tiny.shape(tokens) | {"num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 8}
    text |= {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8, "num_global_key_value_heads": 2}
    vision = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=8)
    config.save_pretrained(tmp_path)
    tokens.save_pretrained(tmp_path)
    torch.manual_seed(0)
    stock = transformers.DiffusionGemmaForBlockDiffusion(config).eval()
    mood = dlmsteer.fit({"good": ["x"] * 50, "bad": ["z"] * 50}, tmp_path, min_docs=1)
    for label, word in (("good", "x"), ("bad", "z")):
        processors = transformers.LogitsProcessorList([dlmsteer.logits_processor(mood[label].at(50), tmp_path)])
        output = stock.generate(torch.tensor([[0, 20, 30]]), max_new_tokens=8, logits_processor=processors)
        assert tokens.decode(output.sequences[0, 3:]) == word * 8
