"""The page at /. Users' text goes only into components that show it as text."""

import asyncio
import html
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from dlmsteer.attributes.analysis import describe
from dlmsteer.attributes.cues import cues
from dlmsteer.attributes.fitting import fit_table
from dlmsteer.attributes.scores import Scoring
from dlmsteer.attributes.table import ScoreTable
from dlmsteer.errors import InputError
from dlmsteer.serving.engine import BusyError, Update
from dlmsteer.serving.gate import MAX_UPLOAD_BYTES
from dlmsteer.serving.menu import Menu
from dlmsteer.serving.service import Service
from dlmsteer.steering.attribute import Attribute
from dlmsteer.steering.base import Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.storage import Stored
from dlmsteer.tasks.results import Request
from dlmsteer.words import word_changes

Spans = list[tuple[str, str | None]]

_UPLOADED = "your upload"
_FAVOURED = 1.5  # the cue weight from which a token is highlighted
_COLOURS = {"favoured": "#fde68a", "cue": "#fde68a", "removed": "#fecaca", "added": "#bbf7d0"}
_STYLE = """
.spans .textfield, .spans .textfield span {display: inline !important; margin: 0; padding: 0; word-break: normal}
.spans .textfield span.label {display: none !important}
"""


@dataclass
class _Handlers:
    """`upload` is the visitor's own attribute. It lives in their session, and never on the shared menu."""

    service: Service

    def _menu(self, upload: Attribute | None) -> Menu:
        shared = self.service.menu
        return Menu(shared.attributes | {_UPLOADED: upload}, allow_toxic=shared.allow_toxic) if upload else shared

    def _steering(self, upload: Attribute | None, name: str, label: str, strength: float) -> Steering:
        steering = self._menu(upload).toward(name, label)
        return steering.at(strength) if strength > 0 else steering

    def pick(self, upload: Attribute | None, name: str) -> Any:
        with _told():
            classes = self._menu(upload).classes(name)
        return gr.Radio(choices=classes, value=classes[0])

    def upload(self, file: str) -> tuple[Attribute, Any, None]:
        path, vocabulary = Path(file), self.service.runner.backbone.vocabulary
        try:
            with _told(hidden=f"{path.parent}/"):
                if path.suffix == ".safetensors":
                    table = ScoreTable.from_stored(Stored.load(path), path)
                    table.check_vocabulary(vocabulary)
                else:
                    table = fit_table(path, vocabulary, Scoring())
        finally:
            path.unlink(missing_ok=True)  # Gradio would serve it to anyone who knew its address
        return Attribute(table), gr.Dropdown(choices=[*self.service.menu.attributes, _UPLOADED], value=_UPLOADED), None

    async def generate(
        self,
        upload: Attribute | None,
        name: str,
        label: str,
        strength: float,
        prompt: str,
        length: float,
        seed: float | None,
    ) -> AsyncIterator[tuple[Spans, Spans]]:
        with _told():
            steering, task = (
                self._steering(upload, name, label, strength),
                self.service.generation({"max_new_tokens": int(length)}),
            )
            favoured = await asyncio.to_thread(_favoured, steering)
            order = self.service.submit(task, [Request(prompt, each, int(seed or 0)) for each in ([steering], [])])
            shown: list[Spans] = [[], []]
            async with aclosing(order.follow()) as updates:
                async for update in updates:
                    side = order.tickets.index(update.ticket)
                    shown[side] = [
                        ("" if task.chat else prompt, None),
                        *self._draft(update, set() if side else favoured),
                    ]
                    yield shown[0], shown[1]

    def _draft(self, update: Update, favoured: set[int]) -> Iterator[tuple[str, str | None]]:
        backbone, waiting = self.service.runner.backbone, []
        for token in update.draft:
            if token in backbone.stop_ids:
                return
            if token is None:
                yield " ░", None
                continue
            waiting.append(token)  # until its character is whole
            text = backbone.vocabulary.texts[token] if len(waiting) == 1 else backbone.vocabulary.decode(waiting)
            if not text.endswith("\ufffd") or len(waiting) > 3:
                yield text, "favoured" if token in favoured else None
                waiting.clear()

    async def rewrite(
        self, upload: Attribute | None, name: str, label: str, strength: float, text: str
    ) -> tuple[Spans, str]:
        with _told():
            result = await self.service.rewrite(Request(text, [self._steering(upload, name, label, strength)]), [])
        return list(word_changes(text, result)), result

    def top_cues(self, upload: Attribute | None, name: str, label: str) -> Spans:
        with _told():
            steering = self._steering(upload, name, label, 0)
        if not isinstance(steering, TokenBias):
            return [("This attribute steers activations, so it has no tokens to list.", None)]
        top = describe(steering.table, self.service.runner.backbone.vocabulary, 60)["classes"][steering.label]["top"]
        return [span for cue in top for span in ((cue["token"].strip(), "cue"), (f" {cue['score']:.1f}   ", None))]


def _favoured(steering: Steering) -> set[int]:
    if not isinstance(steering, TokenBias):
        return set()
    return set((cues(steering.table, steering.label, 8).weights >= _FAVOURED).nonzero()[0].tolist())


@contextmanager
def _told(hidden: str = "") -> Iterator[None]:
    """Show a mistake to the visitor. Gradio reads the message as HTML."""
    try:
        yield
    except (InputError, BusyError) as error:
        raise gr.Error(html.escape(str(error).replace(hidden, "")), print_exception=False) from None


def _spans(label: str, name: str) -> Any:
    return gr.HighlightedText(
        label=label, elem_id=name, elem_classes="spans", color_map=_COLOURS, combine_adjacent=True, interactive=False
    )


def mount(app: FastAPI, service: Service) -> None:
    on, first = _Handlers(service), next(iter(service.menu.attributes))
    with gr.Blocks(title="dlmsteer", analytics_enabled=False, fill_width=True, delete_cache=(600, 600)) as page:
        upload = gr.State(None)
        gr.HTML(f"<h1>dlmsteer</h1><p>Steering {html.escape(service.name)}</p>")
        with gr.Row():
            with gr.Column(scale=1):
                name = gr.Dropdown(list(service.menu.attributes), value=first, label="Attribute", filterable=False)
                label = gr.Radio(service.menu.classes(first), value=service.menu.classes(first)[0], label="Toward")
                strength = gr.Slider(0, 2, value=0, step=0.05, label="Strength λ", info="0 chooses it for you")
                file = gr.File(label="Your CSV of text and label", height=170)
            with gr.Column(scale=3), gr.Tabs():
                with gr.Tab("Generate"):
                    prompt = gr.Textbox("The mayor said that", label="Prompt")
                    with gr.Row():
                        length = gr.Slider(
                            1, 128, value=min(32, service.settings.max_new_tokens), step=1, label="Tokens"
                        )
                        seed = gr.Number(0, precision=0, label="Seed")
                    write = gr.Button("Write", variant="primary")
                    with gr.Row():
                        sides = [
                            _spans("Steered, with favoured tokens lit", "steered"),
                            _spans("Unsteered", "unsteered"),
                        ]
                with gr.Tab("Rewrite"):
                    text = gr.Textbox("The soup at Luigi's was terrible.", label="Your text", lines=4)
                    change = gr.Button("Rewrite it", variant="primary")
                    rewritten = [_spans("Changes", "changes"), gr.Textbox(label="Result", interactive=False)]
                with gr.Tab("Cues") as browsing:
                    top = _spans("The class's top tokens and their scores", "cues")
        chosen, quiet = [upload, name, label], {"api_visibility": "private", "show_progress": "minimal"}
        name.input(on.pick, [upload, name], label, **quiet).then(on.top_cues, chosen, top, **quiet)
        uploaded = file.upload(on.upload, file, [upload, name, file], **quiet)
        uploaded.success(on.pick, [upload, name], label, **quiet).then(on.top_cues, chosen, top, **quiet)
        gr.on([browsing.select, label.input], on.top_cues, chosen, top, **quiet)
        gr.on([write.click, prompt.submit], on.generate, [*chosen, strength, prompt, length, seed], sides, **quiet)
        change.click(on.rewrite, [*chosen, strength, text], rewritten, **quiet)
    page.queue(max_size=64, default_concurrency_limit=16)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # the stock fonts are remote
    gr.mount_gradio_app(
        app,
        page,
        "/",
        theme=theme,
        css=_STYLE,
        footer_links=[],
        max_file_size=MAX_UPLOAD_BYTES,
        ssr_mode=False,
        enable_monitoring=False,
    )
