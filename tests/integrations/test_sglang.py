"""The plug-in, on SGLang's own hook registry, requests, worker method and samplers. Only the model is a stand-in."""

import tomllib
from array import array
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import dlmsteer
from dlmsteer.integrations import in_sglang
from tests import tiny

sglang = pytest.importorskip("sglang")

from sglang.srt import plugins  # noqa: E402
from sglang.srt.dllm.algorithm import get_algorithm, get_algorithm_cls  # noqa: E402
from sglang.srt.dllm.config import DllmConfig  # noqa: E402
from sglang.srt.dllm.mixin.scheduler import SchedulerDllmMixin  # noqa: E402
from sglang.srt.managers.req import Req  # noqa: E402
from sglang.srt.managers.tp_worker import TpModelWorker  # noqa: E402
from sglang.srt.model_executor.forward_batch_info import ForwardMode  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402

TOKENS, BLOCK, MASK = tiny.tokenizer(chat=True), 4, 3
WIDTH = len(TOKENS)
A, X, Z = TOKENS.convert_tokens_to_ids(["a", "x", "z"])
ALGORITHMS = ["LowConfidence", "JointThreshold", "NemotronFastDiffuser", "Gemma4Renoise"]


@pytest.fixture
def start(monkeypatch, tmp_path, checkpoint):
    """start() loads the plug-in as a server does, by the entry point that pyproject.toml declares."""
    corpus = {letter: [letter + " b" * 8] * 50 for letter in "xz"}
    dlmsteer.fit(corpus, checkpoint("chat"), min_docs=1).save(tmp_path / "letters.safetensors")
    monkeypatch.setenv(in_sglang.FILES_VARIABLE, str(tmp_path / "letters.safetensors"))
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["entry-points"]
    monkeypatch.setattr(plugins, "entry_points", lambda group: [EntryPoint(*e, group) for e in declared[group].items()])
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    for owner, name in (SchedulerDllmMixin, "validate_dllm_request"), (TpModelWorker, "_forward_batch_generation_dllm"):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    yield plugins.load_plugins
    plugins.HookRegistry.reset()


class Server:
    """Its model likes "a" best and then "x" and "z", and keeps any of these that it is shown."""

    def __init__(self, algorithm):
        self.separate = get_algorithm_cls(algorithm).requires_separate_context_encoding
        mask = -1 if algorithm == "Gemma4Renoise" else MASK
        self.dllm_config = DllmConfig(algorithm, {}, BLOCK, mask, 8, algorithm == "NemotronFastDiffuser", self.separate)
        self.tokenizer, self.dllm_algorithm = TOKENS, get_algorithm(self.dllm_config)
        self.model_config = SimpleNamespace(vocab_size=WIDTH)
        self.model_config.hf_config = SimpleNamespace(text_config=self.model_config)
        self.model_runner = self.model = self
        self._embeddings = torch.nn.Embedding(WIDTH, 2).requires_grad_(False)
        self._embeddings.embed_scale = 1.0

    def get_input_embeddings(self):
        return self._embeddings

    def prepare_dllm_input_embeds(self, tokens, signal):
        return self._embeddings(tokens)

    def forward(self, batch, pp_proxy_tensors):
        logits = torch.full((len(batch.input_ids), WIDTH), -20.0)
        logits[:, [A, X, Z]] = torch.tensor([5.5, 0, 0]) + 20 * (batch.input_ids[:, None] == torch.tensor([A, X, Z]))
        return SimpleNamespace(logits_output=SimpleNamespace(full_logits=logits), can_run_graph=False)

    def request(self, steer=None, **sampling):
        sampling = SamplingParams(temperature=0, custom_params=None if steer is None else {"steer": steer}, **sampling)
        request = Req("id", "", array("q", [20, 21]), sampling, dllm_config=self.dllm_config)
        return request, SchedulerDllmMixin.validate_dllm_request(self, request)

    def write_block(self, requests):
        for request in requests:
            request.dllm_initialized |= self.separate  # its context has had its own pass
            request._init_fill_ids_for_dllm()
            request.dllm_algo_state = {"seed": A, "started": False}
        blocks = [list(each.full_untruncated_fill_ids[each.dllm_block_offset :][:BLOCK]) for each in requests]
        batch = SimpleNamespace(batch_size=len(requests), input_ids=torch.tensor(blocks).flatten(), rids=None)
        batch.forward_mode, batch.dllm_prompt_mask = ForwardMode.DLLM_EXTEND, None
        batch.dllm_input_preparation_state = None
        for _ in range(BLOCK if self.dllm_algorithm.fdfo else 1):
            TpModelWorker._forward_batch_generation_dllm(self, batch, SimpleNamespace(reqs=requests))
        for request, block in zip(requests, batch.input_ids.view(-1, BLOCK).tolist(), strict=True):
            request.output_ids.extend(block[max(0, 2 - request.dllm_block_offset) :])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_request_of_a_batch_gets_its_own_steering(start, algorithm):
    def texts(server, *asked):
        requests, errors = zip(*map(server.request, asked), strict=True)
        assert not any(errors)
        for _ in range(3):
            server.write_block(requests)
        return [TOKENS.decode(list(each.output_ids)) for each in requests]

    [plain] = texts(Server(algorithm), None)
    start()
    x, untouched, z, idle = texts(server := Server(algorithm), "letters=x@3", None, ["letters=z@3"], "letters=z@0")
    assert untouched == idle == plain == "a" * len(plain)
    # Pacing remembers the earlier blocks, so the cue does not come back.
    assert (x.count("x"), x.count("z"), z.count("z"), z.count("x")) == (1, 0, 1, 0)
    assert "step" not in vars(server.dllm_algorithm)


def test_a_logit_bias_is_applied(start):
    start()
    server = Server("LowConfidence")
    server.write_block([request := server.request(logit_bias={str(Z): 9})[0]])
    assert list(request.output_ids) == [Z, Z]


def test_a_bad_request_is_turned_away_and_names_no_file(start, tmp_path):
    start()
    server = Server("LowConfidence")
    for steer, message in [
        (f"{tmp_path}/letters.safetensors=x", "Unknown attribute"),
        ("guide:some/classifier=positive", "Unknown attribute"),
        ("letters=y", "Unknown class"),
        ("letters=x@nan", "strength"),
        (7, "takes a string"),
    ]:
        assert message in server.request(steer)[1]
    assert "penalties" in server.request("letters=x", frequency_penalty=1)[1]
    server.dllm_config = None
    assert "needs a diffusion model" in server.request("letters=x")[1]


def test_an_unknown_release_is_refused(start, monkeypatch, caplog):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    untouched = TpModelWorker._forward_batch_generation_dllm
    start()
    server = Server("LowConfidence")
    assert "does not steer in 1.1.0" in server.request("letters=x")[1]
    assert server.request()[1] is None
    assert TpModelWorker._forward_batch_generation_dllm is untouched
    assert "does not steer in 1.1.0" in caplog.text
