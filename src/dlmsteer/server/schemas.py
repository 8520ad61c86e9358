"""What clients may send. A field that asks for nothing is dropped, and one that cannot be honoured is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from dlmsteer import InputError
from dlmsteer.server.service import MAX_NEW_TOKENS
from dlmsteer.text.words import literal

MAX_OUTPUTS = 64
MAX_STEERING = 8
ShortText = Annotated[str, Field(min_length=1, max_length=200)]
Stop = Annotated[str, Field(max_length=200)]
Tokens = Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIds = Annotated[list[StrictInt], Field(min_length=1)]

# Fields of OpenAI's and vLLM's protocols that we lack, with the values that switch them off.
_OFF_VALUES: dict[str, list[Any]] = {
    **{name: [0] for name in ("min_p", "top_logprobs")},
    **{name: [1] for name in ("repetition_penalty", "length_penalty", "best_of")},
    **{name: [False] for name in ("logprobs", "echo", "store", "use_beam_search", "include_stop_str_in_output")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},  # tools themselves are refused
    "continuous_usage_stats": [False],
    "parallel_tool_calls": [True, False],
    "skip_special_tokens": [True],
    "response_format": [{"type": "text"}],  # for the routes that have no such field
    "modalities": [["text"]],
    "reasoning_effort": ["none", "minimal"],
}
# Fields that change no answer, whatever their value.
_IGNORED = (
    *("user", "metadata", "safety_identifier", "request_id", "id", "name"),  # for the client's own records
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prompt_cache_breakpoint"),
    *("cache_control", "prediction", "service_tier"),  # these, too, bear only on speed
    *("annotations", "parsed", "provider_specific_fields", "reasoning", "reasoning_content"),  # on earlier answers
)
_CHOICE_OF = {"tools": "tool_choice", "functions": "function_call"}


def _asks_for_nothing(name: str, body: dict[str, Any]) -> bool:
    """Say whether a field that we lack can be dropped, because it is switched off or cannot change the answer."""
    value = body[name]
    if name in _IGNORED:
        return not (isinstance(value, dict) and "steer" in value)  # refuse misplaced steering, or it would be lost
    if name in _CHOICE_OF and body.get(_CHOICE_OF[name]) == "none":
        return True
    if name == "best_of" and value == body.get("n"):
        return True
    if name == "web_search_options":  # {} switches it on
        return value is None
    off_values: list[Any] = [None, "", [], {}, *_OFF_VALUES.get(name, [])]
    # In Python 0 equals False, but `prompt_logprobs: 0` asks for the prompt's own.
    return any(value == off and isinstance(value, bool) == isinstance(off, bool) for off in off_values)


class Strict(BaseModel):
    """Refuses an unknown field, unless it asks for nothing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_ignorable_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: body[name] for name in body if name in cls.model_fields or not _asks_for_nothing(name, body)}


class SteeredRequest(Strict):
    model: Annotated[str, Field(max_length=1000)] | None = None  # any name. One such as MODEL:tone=formal steers
    steer: Annotated[list[ShortText], Field(max_length=MAX_STEERING)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None  # every schema is followed strictly


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema_for_its_type(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema and self.json_schema.schema_ is not None):
            raise ValueError("json_schema.schema goes with the type json_schema, and only with it")
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        """The schema that the answer must follow."""
        if not self.json_schema or self.json_schema.schema_ is None:
            return {"type": "object"} if self.type == "json_object" else None
        described = {"description": self.json_schema.description} if self.json_schema.description else {}
        return described | self.json_schema.schema_


class SamplingRequest(SteeredRequest):
    response_format: ResponseFormat | None = None
    max_tokens: Tokens | None = None
    min_tokens: Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)] | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # -1 and 0 mean all
    n: Annotated[int, Field(ge=1, le=MAX_OUTPUTS)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=300)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class Completion(SamplingRequest):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(min_length=1)] | None
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=5)] | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _is_off_if_false(cls, value: Any) -> Any:
        """Read false as None. It would otherwise become 0, which asks for the written tokens' log-probabilities."""
        return None if value is False else value

    @property
    def top_logprob_count(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        """The prompts, each a text or a list of token ids."""
        prompt = self.prompt or ""
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt


class Part(Strict):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type") not in ("text", "refusal"):
            raise ValueError(f"this server reads only text, and no part of the type {part.get('type')!r}")
        return part


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("only an assistant's message may have no content")
        return self

    @property
    def text(self) -> str:
        content = self.content or self.refusal or ""
        return content if isinstance(content, str) else "".join(part.text for part in content)


class Chat(SamplingRequest):
    messages: Annotated[list[Message], Field(min_length=1, max_length=200)]
    max_completion_tokens: Tokens | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def top_logprob_count(self) -> int | None:
        """How many of the likeliest tokens to give with each one written, or None for no log-probabilities."""
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        return (self.top_logprobs or 0) if self.logprobs else None


class Rewrite(SteeredRequest):
    text: Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1, max_length=MAX_OUTPUTS)]
    style: ShortText | None = None
    format: ShortText | None = None
    keep: Annotated[list[ShortText], Field(max_length=100)] | None = None  # literal phrases

    @property
    def keywords(self) -> dict[str, Any]:
        return {"style": self.style, "format": self.format, "keep": [literal(self.keep)] if self.keep else []}


class Check(Rewrite):
    source: str | Annotated[list[str], Field(max_length=MAX_OUTPUTS)] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
