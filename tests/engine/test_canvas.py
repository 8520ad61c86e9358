"""Instruct diffusion models see their whole canvas, as under their authors' samplers."""

import shutil

import pytest
import torch
import transformers

import dlmsteer

FAMILIES = ["llada", "dream", "chatbert", "mdlm"]


def block_sampler(backbone, prompt, length, block):
    """LLaDA's low-confidence remasking (Nie et al. 2025, Algorithm 5), greedy, block by block on a fixed canvas."""
    text = torch.tensor([*prompt, *[backbone.mask_id] * length])
    for start in range(len(prompt), len(text), block):
        while masks := [i for i in range(start, min(start + block, len(text))) if text[i] == backbone.mask_id]:
            logits = backbone.module(text[None]).logits[0, [i - backbone.shift for i in masks]] + backbone.bans
            confidence, tokens = logits.softmax(dim=1).max(dim=1)
            text[masks[confidence.argmax()]] = tokens[confidence.argmax()]
    return text[len(prompt) :].tolist()


@pytest.mark.parametrize("kind", FAMILIES)
def test_default_gives_the_fixed_length_samplers_tokens(load_tiny, kind):
    model = load_tiny(kind)
    backbone = model._backbone
    expected = block_sampler(backbone, backbone.vocabulary.encode_chat("The food", None), 72, 32)
    end = next((i for i, token in enumerate(expected) if token in backbone.stop_ids), None)
    [result] = model.generate("The food", temperature=0, max_new_tokens=72)
    assert result.text == backbone.vocabulary.decode(expected[:end]).strip() != ""
    assert result.finish_reason == ("length" if end is None else "stop")


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    ("options", "masks"), [({}, 80), ({"preset": "fast", "int8": False}, 80), ({"lookahead": 2}, 34)]
)
def test_the_first_pass_sees_every_mask_unless_told_otherwise(load_tiny, monkeypatch, kind, options, masks):
    model, seen = load_tiny(kind), []
    predict = model._backbone.predict
    monkeypatch.setattr(model._backbone, "predict", lambda queries: seen.append(queries[0]) or predict(queries))
    [result] = model.generate("Hi", min_new_tokens=80, max_new_tokens=80, **options)
    assert seen[0].tokens.count(model._backbone.mask_id) == masks
    assert result.finish_reason == "length"


def test_a_turn_can_end_in_plain_text(checkpoint, tmp_path, predict):
    folder = shutil.copytree(checkpoint("chatbert"), tmp_path / "plain")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)
    tokens.chat_template = (
        "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n[/{{ m.role }}]\n\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]\n{% endif %}"
    )
    tokens.save_pretrained(folder)
    model = dlmsteer.load(folder, device="cpu", dtype="float32")
    start = len(model._backbone.vocabulary.encode_chat("Hi", None))
    answer = torch.tensor(tokens.encode("A great day\n[/assistant]\n\n" + "a" * 30))

    def scripted(logits, rows, columns):
        logits.zero_()[torch.arange(len(columns)), answer[columns - start]] = 99

    predict(model, scripted)
    events = list(model.stream("Hi", max_new_tokens=30))
    assert (events[-1].result.text, events[-1].result.finish_reason) == ("A great day", "stop")
    assert all("A great day".startswith(event.text) for event in events)
