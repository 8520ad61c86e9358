"""Continuing a text or answering a chat: from requests to the engine's jobs, and from its tokens back to text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from dlmsteer.config import FREE_TEXT_SETTINGS, SENTENCE_TOKENS, Config, Values
from dlmsteer.engine.jobs import Draft, Job, LogProbs, Update, appending, on_grid
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.sampling import derive_keys, sequence_key, uniform
from dlmsteer.errors import InputError
from dlmsteer.io.rows import check_text
from dlmsteer.models.backbone import Backbone
from dlmsteer.options import GenerateOptions, choose_temperature
from dlmsteer.steering import paced
from dlmsteer.steering.base import Prompt, TokenContext, until_mask
from dlmsteer.steering.combined import Controls
from dlmsteer.steering.grammar_cursor import Cursor
from dlmsteer.steering.prose import SentenceEnds
from dlmsteer.tasks.base import Event, Request, Task, TokenLogProb, Trace, draft_event, failure, result_of
from dlmsteer.text.sentences import sentence_ends, sentences
from dlmsteer.text.words import tidy

_DEFAULT_SENTENCES = 2  # where no length is given, from a model that has no stop token
_JSON_REFRESH = 16  # the latest tokens that are recomputed between blocks. JSON's finished fields stay cached
_LEAD_CHARACTERS = 400  # of the prompt, in which its last sentence is looked for
_ENDS_IN_WORD = re.compile(r"[^\W\d]{2}\W+\Z")  # "well." does, and "3." or "J." does not
# The end of "done." or of "done. Th": only what follows shows whether a sentence has ended there.
_POSSIBLE_END = re.compile(r"(?<!\W)\W+\Z|[.!?…\n]\W{0,9}\w{1,30}\Z")


class _Output(NamedTuple):
    """A request, with the job that writes its tokens and the decoder that makes text of them."""

    request: Request
    job: Job
    decoder: "_Decoder"


def _has_stopped(outputs: Sequence[_Output], number: int, update: Update) -> bool:
    """Tell the engine whether a job can end early, since its text has a stop string or its last sentence."""
    return update.settled and outputs[number].decoder.decode(update.draft).finish_reason is not None


class Generation(Task):
    """Writes one text for each request."""

    def __init__(self, runner: Runner, options: GenerateOptions, defaults: Values | None = None) -> None:
        """A task that writes through this one gives its own `defaults`, and its texts then never run past a length."""
        super().__init__(runner, options, defaults or self._defaults(runner.backbone))
        self._check(options)
        self.system = options.system
        self.chat = self.vocabulary.has_chat_template and options.chat is not False
        self.name = "chat" if self.chat else "continue"
        self._stops = options.stop
        self._top_logprobs = options.logprobs

        is_tuned = self.process == "masked" and not self.preset.published  # so our own refinements apply
        is_cached_json = options.schema and self.config.cache and not self.backbone.block
        if is_tuned and is_cached_json and "refresh" not in options.given:
            self.config = self.config.replace(refresh=self.config.refresh or _JSON_REFRESH)

        # With no length given, a text runs on to the end of its sentence.
        has_length = "max_new_tokens" in options.given or self.config.sentences or defaults or options.is_structured
        fits_canvas = self.config.whole_canvas and self.chat  # such a model ends its answer in time by itself
        may_finish = is_tuned and runner.backbone.presets.finishes_sentence
        self._finishes_sentence = may_finish and not (has_length or fits_canvas)
        if self._finishes_sentence and not self.backbone.stop_ids:
            self.config = self.config.replace(sentences=_DEFAULT_SENTENCES)
        self._endings = []  # the steering that urges a sentence to end
        if self._finishes_sentence or (is_tuned and self.config.sentences):
            after = self.config.min_new_tokens if self.config.sentences else self.config.max_new_tokens
            self._endings.append(SentenceEnds("", after=after))
        self._writes_prose = bool(self._endings) and self.config.instruct and self.config.pace is None

    def _defaults(self, backbone: Backbone) -> Values:
        return {**backbone.presets.generating, **backbone.rounding}

    def _check(self, options: GenerateOptions) -> None:
        """Refuse the options that this model cannot honour, or that contradict each other."""
        name = self.vocabulary.name
        if (options.chat or options.system is not None) and not self.vocabulary.has_chat_template:
            raise InputError(
                f"{name} has no chat template, so it only continues text. "
                "Drop --system and --chat, or choose a chat model."
            )
        if options.chat is False and options.system is not None:
            raise InputError("A system message needs the chat template. Drop --system or --no-chat.")
        if not all(options.stop):
            raise InputError("Each stop must be a string that is not empty.")
        if self.process != "masked" or self.backbone.has_own_loop:
            options.refuse(("logprobs",), f"{name} draws no token from one distribution here")
            if options.is_structured:
                raise InputError(
                    f"{name} changes all of its tokens at once here, so it cannot follow a schema or regex. "
                    "Choose a masked, block or causal model."
                )
        if options.output:
            options.refuse(("logprobs",), "A run file holds probabilities only in a trace")
        if options.is_structured:
            reason = "A schema or regex is written from left to right, and to its own end"
            options.refuse((*FREE_TEXT_SETTINGS, "stop"), reason)

    def identity(self) -> dict[str, Any]:
        one_draw = {"critic": None, "scorer": None, "checked": False}  # so that a resumed run cannot add or drop one
        framing = {"system": self.system, "stop": self._stops, "runs_on": self._finishes_sentence}
        return super().identity() | one_draw | framing

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        return (event for _, event in self.answer(requests))

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Event]]:
        """Yield each event with its request. A request's first comes before the model runs, and has only masks."""
        for window in self.runner.windows(requests, batches=8):
            outputs = []
            for request in window:
                controls = self.runner.bind([*request.steering, *self._endings], self.config)  # its error ends the call
                try:
                    output = self._prepare(request, controls)
                except InputError as error:
                    yield request, failure(request, self.name, error)
                    continue
                outputs.append(output)
                yield request, self._event(output, Update(draft=[None] * len(output.job.editable)), Trace())
            traces: dict[int, Trace] = defaultdict(Trace)
            for number, update in self.runner.run([output.job for output in outputs], partial(_has_stopped, outputs)):
                traces[number].add(update)
                trace = traces.pop(number) if update.done else traces[number]
                yield outputs[number].request, self._event(outputs[number], update, trace)

    def _prepare(self, request: Request, controls: Controls) -> _Output:
        """Build a request's job: its prompt, followed by masks."""
        before, after = self.backbone.frame(chat=self.chat)  # the special tokens around a text
        tokens = self._prompt_tokens(request)
        if self.backbone.shift and not (before or tokens):  # the first token is predicted from the one before it
            before = [self.backbone.mask_id]
        prefix = before + tokens
        grammar = controls.grammar
        room = self._room_after(tokens or prefix)
        if grammar:
            length = self.options.given.get("max_new_tokens") or max(1, min(grammar.room, room))
        else:
            length = request.length or self.backbone.output_length(len(tokens), self.config, request.noise)
        if self._finishes_sentence:
            length += max(0, min(SENTENCE_TOKENS, room - length))
        if self.backbone.block:  # a causal or block-causal model
            canvas = on_grid(prefix, length, self.backbone.block)
        else:
            canvas = appending(prefix, length, after, self.config)
        self.runner.check_fit(canvas)

        prompt = None if self.chat else request.text
        cursor = Cursor(grammar, length, grammar.lead_after(prompt or "")) if grammar else None
        decoder = _Decoder(self.backbone, self.config, prompt, prefix, self._stops, self._finishes_sentence, cursor)
        # Steering reads from `start`. It sees the user's text if that is continued, and never any instructions.
        continues = not (self.chat or (grammar and grammar.is_json))
        continued = self._encode(request.text) if continues else []
        start = 0 if tokens == continued else len(prefix) - len(continued)
        if self.options.samples > 1:
            controls = controls.varied  # so that one prompt's samples differ from each other
        config = self.config
        limit = controls.suited_temperature
        if self._writes_prose and not limit:
            limit = paced.CONSTANTS.cues_alone.temperature
        if limit:
            config = config.replace(temperature=choose_temperature(self.options, config.temperature, limit))
        variant = float(uniform(derive_keys(sequence_key(request.noise), -3)))  # from 0 to 1. No other draw uses -3
        job = Job(
            canvas,
            config,
            controls,
            request.noise,
            start,
            variant=variant,
            top_logprobs=self._top_logprobs,
            cursor=cursor,
        )
        if self.config.sentences and self.backbone.stop_ids and self.backbone.block:
            job = replace(job, allows=decoder.allows_token)
        return _Output(request, job, decoder)

    def _prompt_tokens(self, request: Request) -> list[int]:
        """Encode the prompt as the steering rewords it, in the chat template if that is on."""
        if request.history and not self.chat:
            raise InputError("A conversation needs the chat template. Choose a chat model, and leave chat on.")
        instructions = [check_text(content) for role, content in request.history if role == "system"]
        turns = [(role, check_text(content)) for role, content in request.history if role != "system"]
        system = "\n\n".join(filter(None, [self.system, *instructions])) if instructions else self.system
        prompt = Prompt(tidy(check_text(request.text)), system, self.chat, self.config.instruct)
        count = self.config.sentences
        if self.chat and count:
            prompt = prompt.instructed(f"Answer in {count} {'sentence' if count == 1 else 'sentences'}.")
        unworded = prompt
        for steering in request.steering:
            prompt = steering.reword(prompt)
        if self._writes_prose and prompt == unworded:
            prefaced = self._encode_prompt(paced.with_plain_preface(prompt), turns)
            if self._room_after(prefaced) >= self.config.max_new_tokens:  # the user's prompt comes before our preface
                return prefaced
        return self._encode_prompt(prompt, turns)

    def _room_after(self, prompt: Sequence[int]) -> int:
        """Return how many tokens can be written after a prompt, within the model's window."""
        frame = sum(map(len, self.backbone.frame(chat=self.chat)))
        return self.backbone.window - len(prompt) - frame - self.config.lookahead - (self.backbone.block or 0)

    def _encode_prompt(self, prompt: Prompt, turns: Sequence[tuple[str, str]]) -> list[int]:
        if prompt.chat:
            return self.vocabulary.encode_chat(prompt.text, prompt.system, turns)
        return self.vocabulary.encode(prompt.text.rstrip(" "))  # the next word's token carries the space

    def _event(self, output: _Output, update: Update, trace: Trace) -> Event:
        """Turn one of the engine's updates into the event that a user sees."""
        request, job, decoder = output
        if update.error:
            return failure(request, self.name, update.error)
        text, tokens, reason = decoder.decode(update.draft if update.settled else [])
        if not update.done:
            text = decoder.stable_prefix(text)
        event = draft_event(request, update, self.backbone)
        event = replace(event, text=text, prompt_tokens=job.editable[0], completion_tokens=tokens)
        details = trace.details if update.done and self.runner.trace else {}
        if self._top_logprobs is not None:
            details["logprobs"] = _token_logprobs(
                event, trace.logprobs, self.backbone.token_texts, is_final=update.done
            )
            event = replace(event, logprobs=details["logprobs"])
        if not update.done:
            return event
        for steering in request.steering:
            if fault := steering.fault(text):
                return failure(request, self.name, fault)
        reason = reason or ("stop" if job.cursor else "length")
        reason = reason if text.strip() else "empty"
        return replace(event, result=result_of(request, self.name, text, reason, writer=self.writer, **details))


class _Decoded(NamedTuple):
    text: str
    tokens: int  # how many were written before any stop token
    finish_reason: str | None  # None: the text goes on


@dataclass(frozen=True)
class _Decoder:
    """Detokenises one request's drafts (its tokens so far, with None for a mask), and applies its stopping criteria."""

    backbone: Backbone
    config: Config
    prompt: str | None  # what the text continues; None for an answer in a chat
    prompt_tokens: Sequence[int]
    stops: Sequence[str]
    finishes_sentence: bool  # whether the text goes past `max_new_tokens`, to the end of that sentence
    cursor: Cursor | None  # under a grammar, nothing may trim or cut the text

    def decode(self, draft: Draft) -> _Decoded:
        """Return a draft's text up to its first mask, cut at its first stop token, stop string or last sentence."""
        written = until_mask(draft)
        tokens = list(takewhile(lambda token: token not in self.backbone.stop_ids, written))
        text = self._text_of(tokens)
        cuts = [(text.index(stop), "stop") for stop in self._stop_strings if stop in text]
        cuts += self._sentence_cuts(text, tokens)
        if self._drops_broken_sentence and (cuts or len(tokens) == len(draft)):
            cuts += self._cut_at_whole_sentence(text)
        end, reason = min(cuts, default=(None, "stop" if len(tokens) < len(written) else None))
        is_turn_end = self._end_of_turn and text[end:].startswith(self._end_of_turn)
        return _Decoded(text[:end].rstrip() if is_turn_end else text[:end], len(tokens), reason)

    def stable_prefix(self, text: str) -> str:
        """Return what may be streamed. Later tokens may still complete a character, a stop string or a sentence."""
        text = text.rstrip("\ufffd")
        begun = [size for stop in self._stop_strings for size in range(1, len(stop)) if text.endswith(stop[:size])]
        text = text[: len(text) - max(begun, default=0)]
        if self.prompt is None:
            text = text.rstrip()
        if self._drops_broken_sentence and (ends := self._sentence_ends(text)):
            return text[: ends[0]]
        return _POSSIBLE_END.sub("", text) if self.config.sentences or self.finishes_sentence else text

    def allows_token(self, token: int, context: TokenContext) -> bool:
        """Refuse a stop token until the last sentence that was asked for has begun."""
        if token not in self.backbone.stop_ids:
            return True
        written = context.before[len(context.before) - context.written :]
        finished = self._sentence_ends(self._text_of(until_mask(written)))  # never lists the last sentence's end
        return len(finished) + 1 >= self.config.sentences

    def _text_of(self, tokens: Sequence[int]) -> str:
        if self.cursor:
            return self.cursor.text_of(tokens)
        text = self.backbone.vocabulary.decode(tokens, after=self.prompt_tokens)
        if self.prompt is None:
            return text.strip()
        return text.removeprefix(" ") if not self.prompt or tidy(self.prompt).endswith(" ") else text

    def _sentence_ends(self, text: str) -> list[int]:
        """Return where the text's sentences end. A first one with no word only closes the prompt's, and is left out."""
        lead = (self.prompt or "")[-_LEAD_CHARACTERS:]
        lead = lead[lead.rindex(sentences(lead)[-1]) :]  # the prompt's last sentence
        ends = [end - len(lead) for end in sentence_ends(lead + text)]
        return [end for end in ends if end > 0 and any(map(str.isalnum, text[:end]))]

    def _sentence_cuts(self, text: str, tokens: Sequence[int]) -> list[tuple[int, str]]:
        """Return each sentence end at which the text has enough sentences and tokens, with its finish reason."""
        wanted = self.config.sentences
        fewest_tokens = self.config.min_new_tokens if wanted else self.config.max_new_tokens
        if not (wanted or self.finishes_sentence) or len(tokens) < fewest_tokens:
            return []
        shortest = len(self._text_of(tokens[:fewest_tokens]))
        reason = "stop" if wanted else "length"  # a model that can stop by itself had more to say
        return [(end, reason) for end in self._sentence_ends(text)[max(0, wanted - 1) :] if end >= shortest]

    @property
    def _drops_broken_sentence(self) -> bool:
        """Whether a second sentence that trails off is left out, as that of a model with no stop token often does."""
        return self.finishes_sentence and not (self.backbone.stop_ids or self.config.min_new_tokens)

    def _cut_at_whole_sentence(self, text: str) -> list[tuple[int, str]]:
        """Return the cut after the second sentence if that ends in a word, or else after the first, if there is one."""
        ends = self._sentence_ends(f"{text} Next")  # an end shows only by the word after it
        if len(ends) >= 2 and _ENDS_IN_WORD.search(text[: ends[1]]):
            return [(ends[1], "stop")]
        return [(ends[0], "stop")] if ends else []

    @property
    def _end_of_turn(self) -> str:
        return self.backbone.vocabulary.end_of_turn.text if self.prompt is None and not self.cursor else ""

    @property
    def _stop_strings(self) -> Sequence[str]:
        return [*self.stops, self._end_of_turn] if self._end_of_turn else self.stops


def _token_logprobs(
    event: Event, logprobs: Mapping[int, LogProbs], token_texts: Sequence[str], *, is_final: bool
) -> tuple[TokenLogProb, ...]:
    """Return the event's tokens with their log-probabilities, trimmed so that they join up to exactly its text.

    The text may lack a leading space or a stop string. A token that is only partly streamed waits for a later event.
    """
    text = event.text
    pieces = [piece or "" for piece in takewhile(lambda piece: piece is not None, event.tokens)]
    start = -max(0, "".join(pieces).find(text.rstrip("\ufffd")))  # of the next token, counted from the text's start
    aligned = []
    for index, piece in enumerate(pieces):
        end = start + len(piece)
        if is_final and index == len(pieces) - 1:  # it also stands for a character that was left unfinished
            end = max(end, len(text))
        if start >= len(text) or (end > len(text) and not is_final):
            break
        if end > 0 or start == 0:
            shown = text[max(0, start) : end]
            sampled = logprobs[index]
            top = [(shown if token == sampled.token else token_texts[token], value) for token, value in sampled.top]
            aligned.append(TokenLogProb(token=shown, logprob=sampled.log_prob, top=tuple(top)))
        start = end
    return tuple(aligned)
