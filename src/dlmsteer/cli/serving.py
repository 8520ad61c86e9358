"""The command that serves."""

import os
import socket
from dataclasses import asdict
from typing import Annotated

from typer import Option

from dlmsteer.cli.display import tell
from dlmsteer.cli.options import BatchSize, Critic, Drafter, ModelOptions, Preset, SettingOptions, Verifier, grouped
from dlmsteer.config import check_settings
from dlmsteer.errors import InputError, require_extra, warn


@grouped
def serve(
    *,
    host: Annotated[str, Option(help="The address to listen on. Set a key before you widen it.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    attribute: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="Repeatable. Or a built-in's name. Default: all built-ins.")
    ] = None,
    api_key: Annotated[str | None, Option(envvar="DLMSTEER_API_KEY", help="Require this key.")] = None,
    allow_toxic: Annotated[
        bool, Option("--allow-toxic", help="Let clients steer toward a class called toxic.")
    ] = False,
    playground: Annotated[bool, Option(help="Serve the playground at /.")] = True,
    preset: Preset = "default",
    batch_size: BatchSize = None,
    critic: Critic = None,
    drafter: Drafter = None,
    verifier: Verifier = None,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    """Serve an OpenAI-compatible API, and a playground."""
    check_settings(preset, asdict(settings))
    for module in ("fastapi", "prometheus_client", "uvicorn", *["gradio"] * playground):
        require_extra(module, "serve")
    if api_key is not None and not api_key.strip():
        raise InputError("The API key is empty. Give one, or drop --api-key.")
    try:  # before the wait for the model
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from None
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    from dlmsteer.serving.app import create_app
    from dlmsteer.serving.catalogue import Catalogue
    from dlmsteer.serving.gate import LOOPBACK
    from dlmsteer.serving.server import Server
    from dlmsteer.serving.service import Service

    with listener:
        loaded = model.load()
        catalogue = Catalogue.load(attribute or [], loaded, allow_toxic=allow_toxic)
        keywords = {"preset": preset, "batch_size": batch_size, "critic": critic, **asdict(settings)}
        service = Service(loaded, catalogue, keywords, {"drafter": drafter, "verifier": verifier})
        app = create_app(service, api_key=api_key, local_only=host in LOOPBACK, playground=playground)
        if host not in LOOPBACK and not api_key:
            warn("Anyone who can reach this address can use the model. Set --api-key.")
        tell(f"Serving {service.name} at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        Server(app, service).run([listener])
