"""What clients may send. A field that cannot be honoured is refused, never ignored."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from dlmsteer.serving.service import MAX_NEW_TOKENS

MAX_OUTPUTS = 16
Short = Annotated[str, Field(min_length=1, max_length=200)]
Tokens = Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Steered(Strict):
    model: str | None = None  # a server has one model, and answers to any name
    steer: Annotated[list[Short], Field(max_length=8)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


class Sampled(Steered):
    max_tokens: Tokens | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_OUTPUTS)] | None = None
    stop: Short | Annotated[list[Short], Field(max_length=4)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=300)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logprobs: Literal[False] | None = None


class Completion(Sampled):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MAX_OUTPUTS)]
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None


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
    text: Annotated[str, Field(min_length=1)]
    keep: Annotated[list[Short], Field(max_length=100)] | None = None  # literal phrases
