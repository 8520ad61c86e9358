"""Steering the real loops of transformers and diffusers."""

import re
from dataclasses import dataclass

import pytest
import torch
import transformers

import dlmsteer
from dlmsteer import InputError, attach
from dlmsteer.models.kernels.tensors import top_few
from dlmsteer.steering.constraints import word_bans
from tests import tiny

CONSTANT = {"pace": 0, "floor": 0}
PROMPT = torch.tensor([[0, 20, 30]])


@dataclass(frozen=True, eq=False, kw_only=True)
class Own(dlmsteer.Steering):
    control: dlmsteer.Control

    def bind(self, backbone, config):
        return self.control


class Watching(dlmsteer.Control):
    def __init__(self):
        self.views = []

    def bias(self, view, logits):
        self.views.append(view)


def causal(checkpoint, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("chat"))
    options = {"do_sample": True, "min_new_tokens": 16, "max_new_tokens": 16} | options
    return model, lambda: model.generate(PROMPT, **options)[0, 3:]


def beams(checkpoint):
    return causal(checkpoint, do_sample=False, num_beams=3)


def gemma(checkpoint):
    model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(checkpoint("diffusion-gemma"))
    return model, lambda: model.generate(PROMPT, max_new_tokens=16).sequences[0, 3:]


def blocks(checkpoint, **options):
    diffusers = pytest.importorskip("diffusers")
    model = transformers.AutoModelForMaskedLM.from_pretrained(checkpoint("chatbert"))
    pipeline = diffusers.LLaDA2Pipeline(model, diffusers.BlockRefinementScheduler(), tiny.tokenizer(chat=True))
    options = {"gen_length": 16, "block_length": 4, "temperature": 1.0, "editing_threshold": None} | options
    return pipeline, lambda: pipeline(input_ids=PROMPT, eos_early_stop=False, **options).sequences[0]


def gemma_with(scheduler, **settings):
    def make(checkpoint):
        diffusers = pytest.importorskip("diffusers")
        schedule = getattr(diffusers, scheduler)(**settings)
        model, _ = gemma(checkpoint)
        pipeline = diffusers.DiffusionGemmaPipeline(model, schedule, tiny.tokenizer(chat=True))
        return pipeline, lambda: pipeline("Hi", gen_length=16, num_inference_steps=6, eos_early_stop=False).sequences[0]

    return make


HOSTS = {
    "causal": causal,
    "beams": beams,
    "gemma": gemma,
    "blocks": blocks,
    "entropy-bound": gemma_with("EntropyBoundScheduler"),
    "refinement": gemma_with("BlockRefinementScheduler"),
    "corrector": gemma_with("DiscreteDDIMScheduler", corrector_steps=1),
}


@pytest.fixture(params=HOSTS)
def hosted(request, checkpoint):
    return HOSTS[request.param](checkpoint)


@pytest.fixture(scope="module")
def letters(checkpoint):
    return dlmsteer.fit({"x": ["x"] * 50, "z": ["z"] * 50}, checkpoint("chat"), min_docs=1)


def text(write):
    torch.manual_seed(0)
    return tiny.tokenizer(chat=True).decode(write())


def state(held):
    model = getattr(held, "model", held) if not isinstance(held, torch.nn.Module) else held
    owners = [held, model, getattr(held, "scheduler", held)]
    hooks = [(len(each._forward_hooks), each.training) for each in model.modules()]
    return [sorted(vars(each)) for each in owners], hooks, model.config.to_dict(), model.config._attn_implementation


def test_it_steers_and_leaves_no_trace(hosted, letters):
    held, write = hosted
    plain, before = text(write), state(held)
    with attach(held, letters["z"].at(50), **CONSTANT) as same:
        assert same is held
        assert text(write).count("z") >= plain.count("z") + 2
    assert (text(write), state(held)) == (plain, before)
    with pytest.raises(KeyError), attach(held, letters["z"]):
        raise KeyError
    assert (text(write), state(held)) == (plain, before)


def test_at_strength_0_the_output_is_the_hosts_own(hosted, letters):
    held, write = hosted
    plain, random_state = text(write), torch.get_rng_state()
    for settings in ({}, {"pace": 0}):
        with attach(held, letters["z"].at(0), **settings):
            assert text(write) == plain
        assert torch.equal(torch.get_rng_state(), random_state)


def test_pacing_keeps_a_strong_bias_from_collapse(hosted, letters):
    held, write = hosted
    with attach(held, letters["z"].at(50), floor=0):
        assert text(write).count("z") <= 3


@pytest.mark.parametrize("make", [causal, blocks])
def test_controls_see_the_output_so_far_and_not_the_prompt_as_written(checkpoint, make):
    held, write = make(checkpoint)
    with attach(held, Own("watch", control=(watching := Watching()))):
        write()
        watching.views.clear()  # the second call starts afresh
        tokens = write().tolist()
    first, *_, last = watching.views
    assert not first.written.any()
    assert last.tokens[0, 3:15].tolist() == tokens[:12]
    assert last.written[0, :15].tolist() == [False] * 3 + [True] * 12


def test_a_loop_is_broken(checkpoint, mood):
    model, _ = causal(checkpoint)
    cycle = torch.tensor(tiny.tokenizer(chat=True).encode(" the staff were"))

    def looping(tokens, scores):
        return torch.zeros_like(scores).index_fill(1, cycle[None, (tokens.shape[1] - 3) % 3], 5)  # likeliest, not sure

    def written():
        return model.generate(PROMPT, max_new_tokens=12, logits_processor=[looping])[0, 3:]

    assert text(written).count(" the staff were") == 4
    with attach(model, mood["good"].at(0.01)):
        assert text(written).count(" the staff were") == 1


def test_one_step_does_not_write_a_cue_at_every_place(checkpoint, letters):
    pipeline, write = blocks(checkpoint, gen_length=13, block_length=16, temperature=0.0, threshold=0.0)
    with attach(pipeline, letters["z"].at(50), **CONSTANT):
        assert text(write).count("z") == 1


def test_diffusion_gemma_takes_a_plain_list_and_leaves_a_reused_one_alone(checkpoint, letters):
    model, _ = gemma(checkpoint)
    calls = []

    def own(input_ids, scores):
        calls.append(1)
        return scores

    class Processor(transformers.LogitsProcessor):
        __call__ = staticmethod(own)

    reused = transformers.LogitsProcessorList([Processor()])
    with attach(model, letters["z"]):
        for processors in ([Processor()], reused):
            model.generate(PROMPT, None, None, None, processors, max_new_tokens=8)
    assert (len(reused), len(calls)) == (1, 12)


def test_a_transformers_pipeline_takes_tables_activations_and_guides(checkpoint, load_tiny, letters):
    pipeline = transformers.pipeline("text-generation", str(checkpoint("chat")), device="cpu")
    directions = dlmsteer.fit_activations({"good": tiny.GOOD, "bad": tiny.BAD}, load_tiny("chat"))
    before, texts = state(pipeline), set()
    for steer in (None, letters["z"].at(50), directions["bad"].at(3), f"guide:{checkpoint('classifier')}=positive@9"):
        with attach(pipeline, steer, floor=0):
            texts.add(pipeline("The food", do_sample=False, max_new_tokens=12)[0]["generated_text"])
    assert (len(texts), state(pipeline)) == (4, before)


def test_what_a_host_cannot_carry_is_refused_by_name(checkpoint, letters):
    model, canvas = causal(checkpoint)[0], gemma(checkpoint)[0]
    unnamed = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**tiny.shape(range(99))))
    before = state(model)
    for held, steer, message in [
        (model, "prompt:sentiment=positive", "LlamaForCausalLM.generate cannot carry PromptSteering (positive)"),
        (model, word_bans(["food"]), "cannot carry WordBan"),
        (model, dlmsteer.Steering("idle"), "neither the logits nor the layers"),
        (canvas, f"guide:{checkpoint('classifier')}=positive", "cannot carry Guidance"),
        (transformers.AutoModelForMaskedLM.from_pretrained(checkpoint()), letters["z"], "no loop to steer"),
        (unnamed, letters["z"], "tokenizer="),
        ("gpt2", letters["z"], "not a str"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)), attach(held, steer):
            pass
    with pytest.raises(InputError, match="more tokens"), attach(unnamed, letters["z"], tokenizer=checkpoint("chat")):
        pass
    with attach(model, letters["z"]), pytest.raises(InputError, match="already"), attach(model, letters["x"]):
        pass
    with attach(model, letters["z"]), pytest.raises(InputError, match="was not steered"):
        model.generate(PROMPT, custom_generate=lambda model, input_ids, **_: input_ids)
    assert state(model) == before


def test_the_top_few_are_those_of_topk():
    rows = torch.randn(9, 1000, generator=torch.Generator().manual_seed(0))
    rows[0, -2:], rows[1, 130:134] = torch.tensor([8.0, 9.0]), torch.arange(5.0, 9.0)
    assert all(map(torch.equal, top_few(rows, 4), rows.topk(4)))
