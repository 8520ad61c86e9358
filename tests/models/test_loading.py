import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dlmsteer
from dlmsteer import InputError
from dlmsteer.models import hardware
from dlmsteer.models.families.dream import Dream
from dlmsteer.models.families.llada import KEY_MAPPING, LLaDA
from dlmsteer.models.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("name", "family", "stock"), [("llada", LLaDA, "LlamaForCausalLM"), ("dream", Dream, "Qwen2ForCausalLM")]
)
def test_published_weights_map_onto_stock_classes(shared, name, family, stock):
    folder = shared / "checkpoints" / name
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    with torch.device("meta"):
        weights = getattr(transformers, stock)(family.stock_config(json.loads((folder / "config.json").read_text())))
    names = list(index["weight_map"])
    for pattern, replacement in KEY_MAPPING.items():
        names = [re.sub(pattern, replacement, name) for name in names]
    assert sorted(names) == sorted(weights.state_dict())
    assert 2 * weights.num_parameters() == index["metadata"]["total_size"]


@pytest.mark.parametrize(("name", "family"), [("llada", LLaDA), ("dream", Dream)])
def test_logits_match_the_upstream_code(shared, vocabulary, tmp_path, name, family):
    folder = shutil.copytree(shared / f"checkpoints/tiny-{name}", tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    shutil.copy(shared / "checkpoints" / name / "generation_config.json", folder)
    backbone = family(family.load_module(folder, json.loads((folder / "config.json").read_text())), vocabulary)
    expected = load_file(folder / "expected.safetensors")
    everywhere = torch.ones_like(expected["input_ids"], dtype=torch.bool)
    for scored in (everywhere, expected["input_ids"] % 3 == 0):
        logits = backbone.logits(expected["input_ids"], everywhere, *scored.nonzero(as_tuple=True))
        torch.testing.assert_close(logits, expected["logits"][scored], atol=1e-4, rtol=0)


def test_cudnn_attention_is_off_only_within_a_pass_on_cuda():
    with hardware.unplanned_attention(torch.device("cuda")):
        assert (torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()) == (False, True)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_device_map(checkpoint, load_tiny, tmp_path):
    spread = dlmsteer.load(checkpoint("llada"), device_map="auto", dtype="float32")
    assert spread.generate("Hi", max_new_tokens=4) == load_tiny("llada").generate("Hi", max_new_tokens=4)


def test_half_precision_models_are_sampled_in_float32(checkpoint):
    backbone = dlmsteer.load(checkpoint(), dtype="bfloat16")._backbone
    tokens = torch.tensor([[0, 3, 2]], device=backbone.device)
    logits = backbone.logits(tokens, tokens >= 0, *(tokens == 3).nonzero(as_tuple=True))
    assert (backbone.module.dtype, logits.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_cpu_dtype_follows_the_hardware(monkeypatch, native, dtype):
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: native)
    assert hardware.pick_dtype(None, torch.device("cpu")) == dtype


def test_refusals_name_the_cause(checkpoint, tmp_path):
    def without(kind, *patterns):
        return shutil.copytree(checkpoint(kind), tmp_path / patterns[0][-4:], ignore=shutil.ignore_patterns(*patterns))

    headless = without("roberta", "model.safetensors")
    transformers.AutoModel.from_pretrained(checkpoint("roberta")).save_pretrained(headless)
    for name, options, cause in [
        (tmp_path / "missing", {}, "no such folder"),
        ("not a/valid/name", {}, "Cannot load the model"),
        (without("roberta", "tokenizer*"), {}, "it has no tokenizer"),
        (headless, {}, "lacks the weights lm_head"),
        (checkpoint(), {"device": "abacus"}, "Cannot use the device"),
        (checkpoint(), {"dtype": "float8"}, "Unknown dtype"),
    ]:
        with pytest.raises(InputError, match=cause):
            dlmsteer.load(name, **options)


@pytest.mark.parametrize(
    ("folder", "config"),
    [
        ("moe", {"model_type": "llada", "architectures": ["LLaDAMoEModel"]}),
        ("fast", {"architectures": ["Fast_dLLM_QwenForCausalLM"]}),
        ("masking", {"mask_token_id": 3}),
        ("diffullama", {}),
    ],
)
def test_other_diffusion_checkpoints_are_named_and_refused(checkpoint, tmp_path, folder, config):
    path = shutil.copytree(checkpoint("causal"), tmp_path / folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(InputError, match=rf"{folder} \(\w+\) is not supported"):
        dlmsteer.load(path.parent, lazy=True)


def test_dream_starts_with_its_tokenizers_token_and_diffucoder_ends_at_its_padding(shared):
    folder = shared / "checkpoints/dream"
    tokenizer = Dream.load_tokenizer(folder)
    tokenizer.add_special_tokens({"pad_token": "<|dlm_pad|>"})
    with torch.device("meta"):
        module = transformers.Qwen2ForCausalLM(Dream.stock_config(json.loads((folder / "config.json").read_text())))
    backbone = Dream(module, Vocabulary(tokenizer, "dream"))
    assert backbone.frame(chat=False) == ([151665], [])
    assert backbone.stop_ids == {151643, 151645, 151667}


@pytest.mark.slow
def test_loading_says_nothing_of_torchao(checkpoint):
    code = f"import dlmsteer; dlmsteer.load({str(checkpoint())!r})"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert not re.search("torchao|Enum", said)
