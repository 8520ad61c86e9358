"""The page at /. Users' text goes only into components that show it as text."""

import html
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from dlmsteer import Attribute, Event, InputError, Steering, fit, load_attribute
from dlmsteer.defaults import REWRITE_STATUSES
from dlmsteer.serving.catalogue import Catalogue, check_fits
from dlmsteer.serving.gate import MAX_UPLOAD_BYTES
from dlmsteer.serving.service import BusyError, Service
from dlmsteer.text.words import word_changes

Spans = list[tuple[str, str | None]]

_UPLOADED = "your upload"
_FAVOURED = math.log(2)  # the boost from which a token is highlighted
_COLOURS = {"favoured": "#fde68a", "cue": "#fde68a", "removed": "#fecaca", "added": "#bbf7d0"}
_STYLE = """
.spans .textfield, .spans .textfield span {display: inline !important; margin: 0; padding: 0; word-break: normal}
.spans .textfield span.label {display: none !important}
"""


@dataclass
class _Handlers:
    """`upload` is the visitor's own attribute. It lives in their session, and never on the shared catalogue."""

    service: Service

    def _catalogue(self, upload: Attribute | None) -> Catalogue:
        shared = self.service.catalogue
        return Catalogue(shared.attributes | {_UPLOADED: upload}, allow_toxic=shared.allow_toxic) if upload else shared

    def _steering(self, upload: Attribute | None, name: str, label: str, strength: float) -> Steering:
        steering = self._catalogue(upload).toward(name, label)
        return steering.at(strength) if strength > 0 else steering

    def pick(self, upload: Attribute | None, name: str) -> Any:
        with _told():
            classes = self._catalogue(upload).classes(name)
        return gr.Radio(choices=classes, value=classes[0])

    def upload(self, file: str) -> tuple[Attribute, Any, None]:
        path, model = Path(file), self.service.model
        try:
            with _told(hidden=f"{path.parent}/"):
                attribute = load_attribute(path, model) if path.suffix == ".safetensors" else fit(path, model)
                check_fits(attribute, model)
        finally:
            path.unlink(missing_ok=True)  # Gradio would serve it to anyone who knew its address
        return attribute, gr.Dropdown(choices=[*self.service.catalogue.attributes, _UPLOADED], value=_UPLOADED), None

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
            calls = [(prompt, self._steering(upload, name, label, strength)), (prompt, None)]
            order = self.service.generate(calls, max_new_tokens=int(length), seed=int(seed or 0) % 2**64)
            opening: Spans = [("" if self.service.model.can_chat else prompt, None)]
            shown: list[Spans] = [[], []]
            boosts: list[dict[int, float]] = [{}, {}]
            async with aclosing(order.follow()) as events:
                async for side, event in events:
                    boosts[side] |= {commit.position: commit.boost for commit in event.commits}
                    shown[side] = [*opening, *_draft(event, boosts[side])]
                    yield shown[0], shown[1]

    async def rewrite(
        self, upload: Attribute | None, name: str, label: str, strength: float, text: str
    ) -> tuple[Spans, str, str]:
        with _told():
            result = await self.service.rewrite(text, steer=self._steering(upload, name, label, strength))
        status = (
            f"{result.rewrite_status}: {REWRITE_STATUSES[result.rewrite_status]}"
            if result.rewrite_status
            else "unchecked"
        )
        return list(word_changes(text, result.text or "")), result.text or "", status

    def top_cues(self, upload: Attribute | None, name: str, label: str) -> Spans:
        with _told():
            label = self._steering(upload, name, label, 0).label
        try:
            top = self._catalogue(upload).attributes[name].describe(60)["classes"][label]["top"]
        except InputError as error:
            return [(str(error), None)]
        return [span for cue in top for span in ((cue["token"].strip(), "cue"), (f" {cue['score']:.1f}   ", None))]


def _draft(event: Event, boosts: dict[int, float]) -> Iterator[tuple[str, str | None]]:
    for position, token in enumerate(event.tokens):
        if token is None:
            yield " ░", None
        else:
            yield token, "favoured" if boosts.get(position, 0) > _FAVOURED else None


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
    on, first = _Handlers(service), next(iter(service.catalogue.attributes))
    with gr.Blocks(title="dlmsteer", analytics_enabled=False, fill_width=True, delete_cache=(600, 600)) as page:
        upload = gr.State(None)
        gr.HTML(f"<h1>dlmsteer</h1><p>Steering {html.escape(service.name)}</p>")
        with gr.Row():
            with gr.Column(scale=1):
                name = gr.Dropdown(list(service.catalogue.attributes), value=first, label="Attribute", filterable=False)
                label = gr.Radio(
                    service.catalogue.classes(first), value=service.catalogue.classes(first)[0], label="Toward"
                )
                strength = gr.Slider(0, 2, value=0, step=0.05, label="Strength λ", info="0 chooses it for you")
                file = gr.File(label="Your CSV of text and label", height=170)
            with gr.Column(scale=3), gr.Tabs():
                with gr.Tab("Generate"):
                    prompt = gr.Textbox("The mayor said that", label="Prompt")
                    with gr.Row():
                        length = gr.Slider(
                            1, 128, value=min(32, service.keywords.get("max_new_tokens") or 32), step=1, label="Tokens"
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
                    rewritten = [
                        _spans("Changes", "changes"),
                        gr.Textbox(label="Result", interactive=False),
                        gr.Textbox(label="Status", interactive=False),
                    ]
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
