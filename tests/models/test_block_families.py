"""LLaDA2, Nemotron-Labs-Diffusion and DiffusionGemma."""

import json
import shutil
from pathlib import Path
from string import ascii_letters

import pytest
import torch
import transformers

import dlmsteer
from dlmsteer import InputError, SteeringWarning
from dlmsteer.engine.sampling import derive_keys, sequence_key
from dlmsteer.models.kernels.cache import Query
from dlmsteer.steering.constraints import word_bans
from dlmsteer.text.words import tidy
from tests import tiny

KINDS = ["llada2", "nemotron", "diffusion-gemma"]
PROMPTS = ["I", "The food was great and the staff were lovely. What a", "The food was great and the"]
# From LLaDA2's modelling code and `generate`, as dllm (ca176752) carries them, for our tiny checkpoint.
UPSTREAM = json.loads((Path(__file__).parent / "upstream_llada2.json").read_text())


def exactly(length):
    return {"chat": False, "min_new_tokens": length, "max_new_tokens": length}


def edited(folder, target, **changes):
    shutil.copytree(folder, target)
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return target


def test_llada2_gives_upstreams_logits_and_greedy_text(load_tiny):
    model = load_tiny("llada2")
    logits = model._backbone.predict([Query(range(10, 50), [0, 5, 31, 39], range(40))])
    torch.testing.assert_close(logits[:, :4], torch.tensor(UPSTREAM["logits"]), atol=2e-4, rtol=0)
    [result] = model.generate("ABCDEFGHIJKLMNOPQRST", threshold=0, **exactly(44))
    assert result.text == model._vocabulary.decode(UPSTREAM["greedy"])


@torch.no_grad()
def nemotron_greedy(stock, tokens, blocks, banned):
    """Its authors' procedure on the stock class, with no cache: a causal seed, then the surest mask of the block."""
    for _ in range(blocks):
        start = len(tokens)
        tokens = [*tokens, int((stock(torch.tensor([tokens])).logits[0, -1] + banned).argmax()), *[3] * 7]
        sees = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        sees[start:] = True
        while masks := [place for place in range(start, len(tokens)) if tokens[place] == 3]:
            logits = stock(torch.tensor([tokens]), attention_mask=sees[None, None]).logits[0, masks] + banned
            chances, best = logits.softmax(dim=1).max(dim=1)
            tokens[masks[chances.argmax()]] = int(best[chances.argmax()])
    return tokens[-8 * blocks :]


def test_nemotron_seeds_each_block_from_its_causal_context(checkpoint, load_tiny):
    model, config = load_tiny("nemotron"), json.loads((checkpoint("nemotron") / "config.json").read_text())
    stock = transformers.Ministral3ForCausalLM.from_pretrained(
        checkpoint("nemotron"),
        config=transformers.Ministral3Config(**{key: config[key] for key in config.keys() - {"model_type"}}),
        key_mapping={"^encoder": "model", "^diffusion_head": "lm_head"},
    )
    banned, vocabulary = model._backbone.bans.clone(), model._vocabulary
    banned[sorted(model._backbone.stop_ids)] = -torch.inf
    expected = [vocabulary.decode(nemotron_greedy(stock, [0, *vocabulary.encode(p)], 3, banned)) for p in PROMPTS]
    for options in ({}, {"batch_size": 1}, {"cache": False}):
        assert [each.text for each in model.generate(PROMPTS, threshold=0, **exactly(24), **options)] == expected
    apart = model._backbone.with_packed(model._backbone.module)  # whose rows attend one by one
    query = Query([20, 21, 22, 3, 3], [3, 4], range(5))
    torch.testing.assert_close(apart.predict([query]), model._backbone.predict([query]))


def test_diffusion_gemma_gives_the_text_of_transformers_own_loop(checkpoint, load_tiny):
    model = load_tiny("diffusion-gemma")
    stock = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(checkpoint("diffusion-gemma"))
    before, [result] = torch.get_rng_state(), model.generate("The food", chat=False, max_new_tokens=16, seed=5)
    assert torch.equal(before, torch.get_rng_state())
    prompt = tokens = [0, *model._vocabulary.encode("The food")]
    for canvas in range(3):
        torch.manual_seed(int(derive_keys(sequence_key((5, 0, 0)), canvas)))
        tokens = stock.generate(torch.tensor([tokens]), max_new_tokens=8).sequences[0].tolist()
    expected = [tokens[len(prompt) + place] for place in model._backbone.shown(tokens[len(prompt) :])[:16]]
    assert len(expected) == 16
    assert result.text == model._vocabulary.decode(expected)


def test_diffusion_gemmas_thoughts_are_left_out(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("diffusion-gemma"), tmp_path / "thinks")
    (tokens := tiny.tokenizer(chat=True)).add_tokens(["<|channel>", "<channel|>"], special_tokens=True)
    tokens.save_pretrained(folder)
    opening, closing = tokens.convert_tokens_to_ids(["<|channel>", "<channel|>"])
    assert dlmsteer.load(folder)._backbone.shown([opening, 40, closing, 41, 1, 42, 4]) == [3, 5, 6]


@pytest.mark.parametrize("kind", KINDS)
def test_each_is_steered_obeys_bans_and_gives_a_row_its_own_noise(load_tiny, kind):
    model = load_tiny(kind)
    letters = dlmsteer.fit({"x": ["x"] * 50, "z": ["z"] * 50}, model, min_docs=1)
    [forced] = model.generate("Hi", steer=letters["z"].at(50), pace=0, floor=0, **exactly(20))
    [plain] = model.generate("Hi", **exactly(20))
    assert forced.text.count("z") >= plain.text.count("z") + 2
    free = model.generate(PROMPTS, **exactly(20))
    assert free[:1] == model.generate(PROMPTS[:1], **exactly(20))
    lone = [letter for letter in ascii_letters if letter.lower() not in "ai"]  # the prompts have those
    [ban] = word_bans(lone)
    banned = model.generate(PROMPTS, ban=lone, **exactly(20))
    found = [any(ban.pattern.search(tidy(each.input + each.text)) for each in own) for own in (free, banned)]
    assert found == [True, False]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_activations_steer_those_that_our_engine_runs(load_tiny, kind):
    model = load_tiny(kind)
    directions = dlmsteer.fit_activations({"good": tiny.GOOD, "bad": tiny.BAD}, model)
    assert (
        model.generate("I", steer=directions["bad"].at(3), **exactly(12))[0].text
        != model.generate("I", **exactly(12))[0].text
    )


def test_what_cannot_work_is_refused_by_name(load_tiny, checkpoint, tmp_path):
    gemma = load_tiny("diffusion-gemma")
    with pytest.raises(InputError, match="own sampler, so it has no use for top_k"):
        gemma.generate("Hi", top_k=3)
    with pytest.raises(InputError, match="cannot take a guide"):
        gemma.generate("Hi", guide=f"{checkpoint('classifier')}=positive")
    with pytest.raises(InputError, match="no list of separate layers"):
        dlmsteer.fit_activations({"good": tiny.GOOD, "bad": tiny.BAD}, gemma)
    with pytest.warns(SteeringWarning, match="temperature has no effect"):
        gemma.generate("Hi", temperature=0, max_new_tokens=4)
    with pytest.raises(InputError, match="differs from LLaDA2.0 in expert_capacity.*SGLang"):
        dlmsteer.load(edited(checkpoint("llada2"), tmp_path / "routed", expert_capacity=4))


def test_dream_has_the_window_that_it_was_trained_with(checkpoint, tmp_path):
    model = dlmsteer.load(edited(checkpoint("dream"), tmp_path / "long", max_position_embeddings=131072))
    assert "window holds 2,048" in model.generate("a " * 2100)[0].error


@pytest.mark.parametrize(("name", "block"), [("SDAR-8B-Chat", 4), ("SDAR-8B-Chat-b32", 32), ("SDAR-b16-bf16", 16)])
def test_sdar_takes_its_block_from_its_name(checkpoint, tmp_path, name, block):
    assert dlmsteer.load(edited(checkpoint("sdar"), tmp_path / name))._backbone.block == block


def test_gemma3_with_a_vision_tower_is_cached_and_has_its_text_layers(tmp_path):
    tokens = tiny.tokenizer(chat=True)
    text = tiny.shape(tokens) | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 1})
    stock = tiny.randomised(transformers.Gemma3ForConditionalGeneration(config)).eval()
    stock.save_pretrained(tmp_path)
    tokens.save_pretrained(tmp_path)
    model = dlmsteer.load(tmp_path, device="cpu", dtype="float32")
    backbone, prompt = model._backbone, torch.tensor([tokens.encode(PROMPTS[1])])
    banned = sorted(set(range(backbone.width)) - set(backbone.allowed_ids) | backbone.stop_ids)
    expected = stock.generate(prompt, max_new_tokens=10, do_sample=False, suppress_tokens=banned)[0, -10:]
    assert backbone.can_cache
    assert model.generate(PROMPTS[1], temperature=0, **exactly(10))[0].text == tokens.decode(expected)
    directions = dlmsteer.fit_activations({"good": tiny.GOOD, "bad": tiny.BAD}, model)
    assert directions._fitted.vectors.shape == (2, 2, 32)


def test_a_checkpoint_that_is_quantised_already_writes_a_run_file(checkpoint, tmp_path):
    model = dlmsteer.load(checkpoint("chat"), device="cpu")
    model._backbone.module.config.quantization_config = transformers.FineGrainedFP8Config()
    model.generate("Hi", max_new_tokens=2, output=tmp_path / "run.jsonl")
    assert len((tmp_path / "run.jsonl").read_text().splitlines()) == 1
    folder = edited(checkpoint("chat"), tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="quantised already"):
        dlmsteer.load(folder, dtype="int8")


def test_batches_grow_with_a_cards_free_memory(checkpoint, monkeypatch):
    def most_rows(free):
        monkeypatch.setattr("dlmsteer.models.backbone.free_memory", lambda device: free)
        model, sizes = dlmsteer.load(checkpoint("chat"), device="cpu", dtype="float32"), []
        predict = model._backbone.predict
        monkeypatch.setattr(model._backbone, "predict", lambda queries: sizes.append(len(queries)) or predict(queries))
        model.generate([f"{number} " * 50 for number in range(100, 150)], **exactly(6))
        return max(sizes)

    assert most_rows(10**6) < 4
    assert most_rows(10**10) == 50
