"""What clients may send. A field that asks for nothing is dropped, and one that cannot be honoured is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from dlmsteer.serving.service import MAX_NEW_TOKENS

MAX_OUTPUTS = 64
Short = Annotated[str, Field(min_length=1, max_length=200)]
Stop = Annotated[str, Field(max_length=200)]
Tokens = Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)]
TokenIds = Annotated[list[StrictInt], Field(min_length=1)]

# Fields of OpenAI's and vLLM's protocols that we lack, with the values that switch them off.
_IDLE: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "top_logprobs")},
    **{name: [1] for name in ("repetition_penalty", "length_penalty", "best_of")},
    **{name: [False] for name in ("logprobs", "echo", "store", "use_beam_search", "include_stop_str_in_output")},
    **{name: [False] for name in ("continuous_usage_stats", "include_obfuscation")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},  # tools themselves are refused
    "parallel_tool_calls": [True, False],
    "skip_special_tokens": [True],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "service_tier": ["auto", "default"],
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "request_id")  # for the client's own records


def _asks_for_nothing(name: str, value: Any) -> bool:
    idle: list[Any] = [None, "", [], {}, *_IDLE.get(name, [])]
    # In Python 0 equals False, but `logprobs: 0` asks for the written tokens' own.
    return name in _LABELS or any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in idle)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: each for name, each in body.items() if name in cls.model_fields or not _asks_for_nothing(name, each)
        }


class Steered(Strict):
    model: Annotated[str, Field(max_length=1000)] | None = None  # any name will do, and some steer
    steer: Annotated[list[Short], Field(max_length=8)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


class Sampled(Steered):
    max_tokens: Tokens | None = None
    min_tokens: Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)] | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # -1 and 0 mean all
    n: Annotated[int, Field(ge=1, le=MAX_OUTPUTS)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=300)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class Completion(Sampled):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(min_length=1)]

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class Part(Strict):
    type: Literal["text"]
    text: str


class Message(BaseModel):  # clients send an earlier answer back with all of its fields
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Chat(Sampled):
    messages: Annotated[list[Message], Field(min_length=1, max_length=200)]
    max_completion_tokens: Tokens | None = None


class Rewrite(Steered):
    text: Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1, max_length=MAX_OUTPUTS)]
    keep: Annotated[list[Short], Field(max_length=100)] | None = None  # literal phrases
