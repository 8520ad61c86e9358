"""Continuing a text, or answering through a chat template."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dlmsteer.config import FREE_TEXT_SETTINGS, SEARCH, SENTENCE_TOKENS, Values
from dlmsteer.engine.jobs import Job, Update, appending, on_grid
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.sampling import derive, sequence_key, uniform
from dlmsteer.engine.search import search
from dlmsteer.errors import InputError
from dlmsteer.io.tables import check_text
from dlmsteer.options import GenerateOptions
from dlmsteer.steering.base import Prompt, TokenContext, until_mask
from dlmsteer.steering.grammar_cursor import Cursor
from dlmsteer.steering.prose import SentenceEnds
from dlmsteer.tasks.base import Event, Request, Task, Trace, draft_event, failure, result_of
from dlmsteer.tasks.drafts import DraftReader, ExactReader, token_log_probs
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.search_scores import DraftScorer, SearchScores
from dlmsteer.text.words import tidy

_OPEN_SENTENCES = 2  # where no length is given, from a model that cannot stop by itself
_JSON_REFRESH = 16  # tokens. A two-way model need not read the example and the finished fields again for each block


class _Writing(NamedTuple):
    request: Request
    job: Job
    reader: DraftReader


class Generation(Task):
    def __init__(
        self, runner: Runner, options: GenerateOptions, helpers: Helpers | None = None, defaults: Values | None = None
    ) -> None:
        self._search = SearchScores(runner.backbone, helpers, options)
        family, system, chat, stop = runner.backbone.presets, options.system, options.chat, options.stop
        own = {**family.generating, **runner.backbone.rounding, **self._search.defaults}
        super().__init__(runner, options, defaults or own)
        if (chat or system is not None) and not self.vocabulary.has_chat_template:
            raise InputError(
                f"{self.vocabulary.name} has no chat template, so it only continues text. "
                "Drop --system and --chat, or choose a chat model."
            )
        if chat is False and system is not None:
            raise InputError("A system message needs the chat template. Drop --system or --no-chat.")
        if not all(stop):
            raise InputError("Each stop must be a string that is not empty.")
        self.system, self.chat = system, self.vocabulary.has_chat_template and chat is not False
        self._stops, self._top = stop, options.logprobs
        if self.process != "masked" or self.backbone.has_own_loop:
            options.refuse(("logprobs",), f"{self.vocabulary.name} draws no token from one distribution here")
        if options.output:
            options.refuse(("logprobs",), "A run file holds probabilities only in a trace")
        config, is_tuned = self.config, self.process == "masked" and not self.preset.published
        if options.is_structured:
            self._check_grammar(options)
        if options.schema and is_tuned and config.cache and not (self.backbone.block or "refresh" in options.given):
            self.config = config.replace(refresh=config.refresh or _JSON_REFRESH)
        is_open = "max_new_tokens" not in options.given and not (config.sentences or defaults or options.is_structured)
        self._runs_on = is_open and is_tuned and family.finishes_sentence and not (config.whole_canvas and self.chat)
        if self._runs_on and not self.backbone.stop_ids:
            self.config = config = config.replace(sentences=_OPEN_SENTENCES)
        after = config.min_new_tokens if config.sentences else config.max_new_tokens
        self._endings = [SentenceEnds("", after=after)] if self._runs_on or (config.sentences and is_tuned) else []
        self.name = "chat" if self.chat else "continue"

    def _check_grammar(self, options: GenerateOptions) -> None:
        if self.process != "masked" or self.backbone.has_own_loop:
            raise InputError(
                f"{self.vocabulary.name} changes all of its tokens at once here, so it cannot follow a schema or "
                "regex. Choose a masked, block or causal model."
            )
        reason = "A schema or regex is written from left to right, and to its own end"
        options.refuse((*FREE_TEXT_SETTINGS, "stop"), reason)

    def identity(self) -> dict[str, Any]:
        own = {"system": self.system, "stop": self._stops, "runs_on": self._runs_on}
        return super().identity() | own | self._search.identity()

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        return (event for _, event in self.answer(requests))

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Event]]:
        """Yield each event with its request. A request's first comes before the model runs, and has only masks."""
        for window in self.runner.windows(requests, batches=8):
            accepted: list[_Writing] = []
            for request in window:
                self.runner.bind([*request.steering, *self._endings], self.config)  # a mistake here fails the call
                try:
                    accepted.append(writing := self._prepare(request))
                except InputError as error:
                    yield request, failure(request, self.name, error)
                    continue
                yield request, self._event(writing, Update(draft=[None] * len(writing.job.editable)), Trace())
            traces: dict[int, Trace] = defaultdict(Trace)
            for number, update in self._updates(accepted):
                traces[number].add(update)
                trace = traces.pop(number) if update.done else traces[number]
                yield accepted[number].request, self._event(accepted[number], update, trace)

    def _updates(self, accepted: Sequence[_Writing]) -> Iterator[tuple[int, Update]]:
        def has_stopped(number: int, update: Update) -> bool:
            return update.settled and accepted[number].reader.read(update.draft).finish_reason is not None

        jobs = [each.job for each in accepted]
        if not self._search.searches:
            return self.runner.run(jobs, has_stopped)
        judges = []
        for request, _, reader in accepted:
            asked, start = (request.text, 0) if self.chat else (None, len(request.text))
            judges.append(DraftScorer(reader, self._search.panel(request.steering, self.config, asked, start)))
        return search(self.runner, jobs, judges, SEARCH)

    def _prepare(self, request: Request) -> _Writing:
        before, after = self.backbone.frame(chat=self.chat)
        tokens = self._prompt_tokens(request)
        if self.backbone.shift and not (before or tokens):  # the first token is predicted from the one before it
            before = [self.backbone.mask_id]
        controls = self.runner.bind([*request.steering, *self._endings], self.config)
        free = self.backbone.window - len(before + tokens + after) - self.config.lookahead - (self.backbone.block or 0)
        if grammar := controls.grammar:
            length = self.options.given.get("max_new_tokens") or max(1, min(grammar.room, free))
        else:
            length = request.length or self.backbone.output_length(len(tokens), self.config, request.noise)
        if self._runs_on:
            length += max(0, min(SENTENCE_TOKENS, free - length))
        if self.backbone.block:
            canvas = on_grid(before + tokens, length, self.backbone.block)
        else:
            canvas = appending(before + tokens, length, after, self.config)
        self.runner.check_fit(canvas)
        prompt = None if self.chat else request.text
        cursor = Cursor(grammar, length, grammar.lead_after(prompt or "")) if grammar else None
        reader = DraftReader(self.backbone, self.config, prompt, before + tokens, self._stops, self._runs_on)
        if cursor:
            reader = ExactReader(self.backbone, self.config, prompt, before + tokens, cursor=cursor)
        is_apart = self.chat or (grammar and grammar.is_json)  # from the prompt, which a guide then does not read
        own_text = [] if is_apart else self.vocabulary.encode(tidy(request.text).rstrip(" "))
        start = len(before + tokens) - len(own_text) if tokens != own_text else 0
        variant = float(uniform(derive(sequence_key(request.noise), -3)))
        config, controls = self.config, controls.varied if self.options.samples > 1 else controls
        if controls.suited_temperature and "temperature" not in self.options.given:
            config = config.replace(temperature=min(config.temperature, controls.suited_temperature))
        job = Job(canvas, config, controls, request.noise, start=start, variant=variant, top=self._top, cursor=cursor)
        if self.config.sentences and self.backbone.stop_ids and self.backbone.block:
            job = replace(job, allows=partial(_has_all_sentences, reader))
        return _Writing(request, job, reader)

    def _prompt_tokens(self, request: Request) -> list[int]:
        if request.history and not self.chat:
            raise InputError("A conversation needs the chat template. Choose a chat model, and leave chat on.")
        instructions = [check_text(content) for role, content in request.history if role == "system"]
        turns = [(role, check_text(content)) for role, content in request.history if role != "system"]
        system = "\n\n".join(filter(None, [self.system, *instructions])) if instructions else self.system
        prompt = Prompt(tidy(check_text(request.text)), system, self.chat, self.config.instruct)
        if self.chat and (count := self.config.sentences):
            prompt = prompt.instructed(f"Answer in {count} sentence{'s' * (count > 1)}.")
        for steering in request.steering:
            prompt = steering.reword(prompt)
        if prompt.chat:
            return self.vocabulary.encode_chat(prompt.text, prompt.system, turns)
        # A word's token carries the space before it, so a final space would be a token of its own.
        return self.vocabulary.encode(prompt.text.rstrip(" "))

    def _event(self, writing: _Writing, update: Update, trace: Trace) -> Event:
        request, job, reader = writing
        if update.error:
            return failure(request, self.name, update.error)
        text, tokens, reason = reader.read(update.draft if update.settled else [])
        event = draft_event(request, update, self.backbone)
        event = replace(event, prompt_tokens=job.editable[0], completion_tokens=tokens)
        text = text if update.done else reader.certain(text)
        if self._top is not None:
            found = token_log_probs(event.tokens, trace.odds, text, self.backbone.token_texts, is_whole=update.done)
            event = replace(event, logprobs=found)
        if not update.done:
            return replace(event, text=text)
        for steering in request.steering:
            if fault := steering.fault(text):
                return failure(request, self.name, fault)
        details = trace.details if self.runner.trace else {}
        details |= {} if self._top is None else {"logprobs": event.logprobs}
        reason = reason or ("stop" if job.cursor else "length")
        result = result_of(request, self.name, text, reason if text.strip() else "empty", **details)
        return replace(event, text=text, result=result)


def _has_all_sentences(reader: DraftReader, token: int, context: TokenContext) -> bool:
    """Let a model stop only in the last of the sentences that were asked for."""
    if token not in reader.backbone.stop_ids:
        return True
    text = reader.text_of(until_mask(context.before[len(context.before) - context.written :]))
    return len(reader.ends(text)) + 1 >= reader.config.sentences
