"""Teaching a rewriter, on a tiny masked LM and a style that only swaps the first word."""

import json
import logging
from itertools import compress, product
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dlmsteer
from dlmsteer import InputError, defaults
from dlmsteer.models.families.rewriter import WEIGHTS, Adapter
from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.loading import load_rewriter_base
from dlmsteer.options import RewriteOptions
from dlmsteer.training import marking
from dlmsteer.training.loop import CHECKPOINT, Observer
from dlmsteer.training.pairs import Pair, hold_out, read_training_pairs
from dlmsteer.training.plans import RewriterPlan
from dlmsteer.training.rewriter import add_lora, train_rewriter
from dlmsteer.training.rewriter_noise import Encoded, left_to_right, scattered

pytestmark = pytest.mark.slow

WORDS = ["food", "staff", "room", "view", "was", "the"]
PAIRS = [Pair(f"{a} {b}", "great", "glad") for a, b in product(WORDS, WORDS)]
PAIRS += [Pair(pair.before, "awful", "sad") for pair in PAIRS]
FAST = {"learning_rate": 0.01, "batch_size": 12, "device": "cpu"}


@pytest.fixture(scope="module")
def taught(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    dlmsteer.train_rewriter(PAIRS, folder, model=checkpoint(), epochs=40, **FAST)
    return folder


@pytest.fixture(scope="module")
def rewriter(taught):
    return dlmsteer.load(taught, device="cpu", dtype="float32")


@pytest.mark.parametrize("preset", ["default", "fast", "paper"])
def test_it_writes_each_style_that_it_was_taught(rewriter, preset):
    options = {"mode": "paraphrase", "preset": preset, "temperature": 0}
    texts = [rewriter.rewrite("room food", style=style, **options)[0].text for style in ("glad", "Sad")]
    assert texts == ["great", "awful"]


def test_a_taught_style_is_checked_by_what_its_pairs_showed(rewriter):
    glad, plain = rewriter.check(["great", "room food"], style="glad")
    assert glad.on_target > 0.8 > 0.2 > plain.on_target
    left, rewritten = rewriter.rewrite(["great", "room food"], style="glad")
    assert (left.rewrite_status, rewritten.text) == ("already", "great")


def test_an_epoch_judges_every_text_once(checkpoint, monkeypatch):
    backbone, _ = load_rewriter_base(str(checkpoint()), torch.device("cpu"))
    judged = marking.from_pairs(PAIRS)
    loss = marking.MarkingLoss(backbone, judged, batches=10, known={})
    seen, encode = [], loss._encode
    monkeypatch.setattr(loss, "_encode", lambda text: seen.append(text) or encode(text))
    assert all(loss((step + 0.5) / 10).isfinite() for step in range(10))
    assert sorted(map(repr, seen)) == sorted(map(repr, judged))


@pytest.mark.parametrize(
    ("faulty", "mended", "blamed"),
    [
        ("[abc|aXc]", "[abc|abc]", "bX"),
        ("[abc|ab]", "[abc|abc]", "c]"),
        ("[abc|abcXY]", "[abc|abc]", "XY"),
    ],
)
def test_the_tokens_that_mending_changes_are_at_fault(faulty, mended, blamed):
    assert "".join(compress(faulty, marking.faulty_tokens(list(faulty), list(mended)))) == blamed


def test_the_adapter_is_merged_only_if_its_weights_are_read(taught, rewriter, monkeypatch):
    monkeypatch.setattr("dlmsteer.models.backbone._PACKED_WEIGHTS", (0, 1e9))  # so that its int8 weights are cached
    cold, warm = (dlmsteer.load(taught, device="cpu") for _ in range(2))
    for model in (cold, warm):
        assert model.rewrite("room food", style="sad", mode="paraphrase")[0].text == "awful"
    assert (len(cold._backbone.unmerged), len(warm._backbone.unmerged)) == (0, 1)
    assert warm.rewrite("room food", style="sad", mode="paraphrase", int8=False)[0].text == "awful"


def test_a_style_that_it_does_not_know_is_refused(rewriter):
    with pytest.raises(InputError, match="not taught the style 'angry'. It knows glad, sad"):
        rewriter.rewrite("room food", style="angry")
    with pytest.raises(InputError, match="Choose one with --style: glad, sad"):
        rewriter.rewrite("room food")


def test_one_taught_style_needs_no_steering_and_starts_from_the_built_in_adapter(taught, write, cli, monkeypatch):
    monkeypatch.setattr("dlmsteer.defaults.EDITOR_FOLDER", taught)
    write("pairs.csv", "Before;After\n" + "".join(f"{pair.before};great\n\n" for pair in PAIRS))
    ran = cli("train", "rewriter", "pairs.csv", "-o", "house", "--epochs", 12, "--learning-rate", 0.01)
    assert (ran.status, "Validation loss" in ran.err, "→ great" in ran.err) == (0, True, True)
    assert Adapter.read("house").base == Adapter.read(taught).base
    assert cli("rewrite", "room food", "--model", "house").out.strip() == "great"


@pytest.fixture
def as_default(model, taught, monkeypatch):
    """The tiny base as the default model, and its adapter as the one that ships."""
    monkeypatch.setattr("dlmsteer.defaults.MODEL", model.name)
    monkeypatch.setattr("dlmsteer.defaults.REWRITER_FOLDER", taught)
    monkeypatch.setattr("dlmsteer.defaults.EDITOR_FOLDER", taught)
    return dlmsteer.load(model.name, device="cpu", dtype="float32")


@pytest.mark.parametrize("way", [{"mode": "paraphrase"}, {"drafter": "diffusion"}])
def test_the_default_model_rewrites_with_its_adapter_under_bans_tables_and_guides(as_default, checkpoint, mood, way):
    def draft(**steering):
        [result] = as_default.rewrite("room food", style="glad", trace=True, **way, **steering)
        return result.attempts[0].text if result.attempts else result.text

    assert draft() == "great"
    assert "great" not in draft(ban="great")
    [result] = as_default.rewrite("room food", style="glad", trace=True, steer=mood["bad"].at(1000), **way)
    assert "great" not in (result.attempts[0].text if result.attempts else result.text)
    guided = [draft(guide=f"{checkpoint('classifier')}={label}@100000") for label in ("positive", "negative")]
    assert guided != ["great", "great"]


@pytest.mark.parametrize(("settings", "block_size"), [({}, 1), ({"cache": False}, None)])
def test_checked_drafts_go_from_left_to_right_unless_the_user_sets_the_sampler(rewriter, settings, block_size):
    options = RewriteOptions(reader="none", verifier="none", **settings)
    assert rewriter._task(options)._diffusion.options.block_size == block_size


def test_peft_loads_the_adapter_and_gives_the_merged_models_logits(taught, rewriter, checkpoint):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForMaskedLM.from_pretrained(checkpoint())
    tokens = torch.tensor([[0, 20, 3, 21, 2]])
    untouched = base(tokens).logits
    theirs = peft.PeftModel.from_pretrained(base, taught)(input_ids=tokens).logits
    ours = rewriter._backbone.module(tokens).logits
    assert torch.allclose(theirs, ours, atol=1e-3)
    assert not torch.allclose(untouched, ours, atol=1)


def test_a_killed_run_resumes_to_the_same_adapter(checkpoint, tmp_path):
    plan = RewriterPlan(base=str(checkpoint()), epochs=1, batch_size=12, held_out=0, checkpoint_minutes=0)

    def kill(share):
        if share > 0.5:
            raise KeyboardInterrupt

    train_rewriter(PAIRS, tmp_path / "whole", plan, "cpu", Observer())
    with pytest.raises(KeyboardInterrupt):
        train_rewriter(PAIRS, tmp_path / "cut", plan, "cpu", Observer(progress=kill))
    assert all("adapter" in name or "head" in name or "/" in name for name in load_file(tmp_path / "cut" / CHECKPOINT))
    with pytest.raises(InputError, match="unfinished"):
        dlmsteer.load(tmp_path / "cut")
    log = []
    train_rewriter(PAIRS, tmp_path / "cut", plan, "cpu", Observer(log=log.append))
    assert any("Resuming" in line for line in log)
    assert (tmp_path / "cut" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


@pytest.mark.parametrize("kind", ["modernbert", "roberta"])
def test_one_training_pass_predicts_as_the_sampler_does_under_a_kv_cache(checkpoint, kind):
    backbone, _ = load_rewriter_base(str(checkpoint(kind)), torch.device("cpu"))
    pair = Encoded(prompt=list(range(20, 32)), answer=[40, 41, 42, 43])
    batch = left_to_right([pair], backbone)
    steps = len(pair.answer) - 1
    later = torch.zeros_like(batch.tokens, dtype=torch.bool)
    later[0, -steps:] = True
    together = backbone.logits_under(batch.attends, batch.tokens, batch.positions, later)

    tokens = batch.tokens[0, : -2 * steps].tolist()
    slot = backbone.cache.slot(len(tokens))
    backbone.predict([Query(tokens, [len(pair.prompt)], range(len(tokens)), slot)])
    position = len(pair.prompt)
    tokens[position] = pair.answer[0]
    stepwise = backbone.predict([Query(tokens, [position + 1], [position, position + 1], slot)])
    # In the sampler, the committed token sees the next mask afresh. So the two agree closely, but not exactly.
    assert torch.cosine_similarity(together[0], stepwise[0], dim=0) > 0.9
    assert batch.targets[later].tolist() == pair.answer[1:]


def test_no_prediction_can_see_its_own_target(checkpoint):
    backbone, _ = load_rewriter_base(str(checkpoint()), torch.device("cpu"))

    def predictions(answer):
        torch.manual_seed(0)
        batch = left_to_right([Encoded(list(range(20, 26)), answer)], backbone)
        logits = backbone.logits_under(batch.attends, batch.tokens, batch.positions, batch.weights > 0)
        return logits[-(len(answer) - 1) :]

    first, second = predictions([40, 41, 42, 43, 44]), predictions([40, 41, 50, 51, 44])
    assert torch.allclose(first[:2], second[:2], atol=1e-5)  # of the second token, and of the third, which differs
    assert not torch.allclose(first[2], second[2], atol=1e-2)


def test_scattered_noise_masks_only_the_canvas(checkpoint):
    backbone, _ = load_rewriter_base(str(checkpoint()), torch.device("cpu"))
    torch.manual_seed(0)
    batch = scattered([Encoded(list(range(20, 26)), [40, 41, 42])] * 50, backbone)
    masked = batch.tokens == backbone.mask_id
    assert not masked[:, :6].any()
    assert masked[:, 6:9].any(dim=1).all()
    assert torch.equal(masked, batch.weights > 0)


def test_int8_products_give_nearly_the_exact_gradient(checkpoint, monkeypatch):
    def gradient():
        torch.manual_seed(0)
        module = transformers.AutoModelForMaskedLM.from_pretrained(checkpoint()).requires_grad_(False)
        layers = add_lora(module, {})
        tokens = torch.arange(20, 40)[None]
        module(tokens, labels=tokens).loss.backward()
        return torch.cat([layer.up.grad.flatten() for layer in layers.values()])

    fast = gradient()
    monkeypatch.setattr("dlmsteer.training.rewriter.cpu_can_pack", lambda: False)
    assert torch.cosine_similarity(fast, gradient(), dim=0) > 0.95


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("before,after\n" + "".join(f"a {n},b {n}\n" for n in range(5)), "5 different pairs .* at least 20"),
        ("before,after\n" + "a,b\n" * 50, "1 different pairs"),
        ("before,after\n" + "".join(f"a {n},a {n}\n" for n in range(50)), "identical"),
        ("old,new\na,b\n", "need the columns before and after. Those given are: old, new"),
        ("before,after\na,b\nc,\n", "Pair 2 has nothing in the column after"),
    ],
)
def test_pairs_that_can_teach_nothing_are_refused(write, text, cause):
    with pytest.raises(InputError, match=cause):
        read_training_pairs(write("pairs.csv", text))


def test_a_pair_that_is_too_long_is_refused(checkpoint, tmp_path):
    with pytest.raises(InputError, match="The longest pair needs"):
        dlmsteer.train_rewriter([*PAIRS, ("food " * 300, "great")], tmp_path, model=checkpoint(), held_out=0)


def test_a_source_is_held_out_with_all_of_its_rewrites():
    train, held_out = hold_out(PAIRS, 0.3, seed=0)
    assert len(train) + len(held_out) == len(PAIRS) > len(held_out) > 0
    assert not {pair.before for pair in train} & {pair.before for pair in held_out}


def test_python_logs_its_progress(checkpoint, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "dlmsteer"):
        dlmsteer.train_rewriter(PAIRS, tmp_path, model=checkpoint(), epochs=0.2, held_out=0.2, **FAST)
    assert "Validation loss" in caplog.text


@pytest.mark.parametrize(("change", "cause"), [({"version": 2}, "newer dlmsteer"), ({"version": None}, "damaged")])
def test_a_folder_that_cannot_be_read_says_why(taught, write, change, cause):
    for path in taught.iterdir():
        write(f"copy/{path.name}", path.read_bytes())
    write("copy/rewriter.json", json.dumps(json.loads(Path("copy/rewriter.json").read_text()) | change))
    with pytest.raises(InputError, match=cause):
        dlmsteer.load("copy")


def test_the_adapter_that_ships_rewrites_with_the_default_model(real_model):
    source = "Send the contract to Ana by 5 May."
    [result] = real_model.rewrite(source, mode="paraphrase", style="polite")
    assert "please" in result.text.lower()
    assert "the contract to Ana by 5 May" in result.text
    assert (defaults.REWRITER_FOLDER / WEIGHTS).stat().st_size < 20e6
    assert len(Adapter.read(defaults.REWRITER_FOLDER).revision) == 40


def test_a_merge_that_was_interrupted_is_finished_by_the_next_call(taught, monkeypatch):
    whole, interrupted = (dlmsteer.load(taught, device="cpu")._backbone for _ in range(2))
    find = interrupted.stored.get_submodule
    calls = iter(range(99))

    def press_ctrl_c_once(name):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return find(name)

    monkeypatch.setattr(interrupted.stored, "get_submodule", press_ctrl_c_once)
    with pytest.raises(KeyboardInterrupt):
        interrupted.prepared().module.eval()
    torch.testing.assert_close(interrupted.module.state_dict(), whole.module.state_dict(), atol=0, rtol=0)
