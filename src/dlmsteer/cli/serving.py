"""The command that serves."""

import socket
from typing import Annotated, Any

from typer import Option

from dlmsteer.cli.display import tell
from dlmsteer.cli.options import ModelOptions, flags_of
from dlmsteer.config import Config
from dlmsteer.errors import InputError, require_extra
from dlmsteer.memory import share_one_heap
from dlmsteer.options import GenerateOptions, RewriteOptions

GenerateFlags: Any = flags_of(GenerateOptions, ["preset", "batch_size", "critic", *Config.model_fields])
HelperFlags: Any = flags_of(RewriteOptions, ["drafter", "reader", "verifier", "key_env"])


def serve(
    *,
    host: Annotated[str, Option(help="The address to listen on. Beyond loopback, it needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    attribute: Annotated[list[str] | None, Option(help="Repeatable. NAME=FILE or a built-in. Default: all.")] = None,
    api_key: Annotated[str | None, Option(envvar="DLMSTEER_API_KEY", help="Require this key.")] = None,
    allow_no_key: Annotated[bool, Option("--allow-no-key", help="Listen beyond loopback, open to all.")] = False,
    allow_toxic: Annotated[bool, Option("--allow-toxic", help="Let clients steer toward the class toxic.")] = False,
    playground: Annotated[bool, Option(help="Serve the playground at /.")] = True,
    model: ModelOptions,
    helpers: HelperFlags,
    flags: GenerateFlags,
) -> None:
    """Serve an OpenAI-compatible API, and a playground."""
    share_one_heap()
    keywords = GenerateOptions(**vars(flags)).model_dump(exclude_unset=True)
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        require_extra(module, "serve")
    from dlmsteer.server.gate import is_loopback

    if api_key is not None and not api_key.strip():
        raise InputError("The API key is empty. Give one, or drop --api-key.")
    if not (is_loopback(host) or api_key or allow_no_key):
        raise InputError(
            f"With --host {host!r} and no key, anyone who can reach this machine could use the model. "
            "Set --api-key or DLMSTEER_API_KEY, or add --allow-no-key if you mean that."
        )
    try:  # before the wait for the model
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from None
    from dlmsteer.server.app import Server, create_app
    from dlmsteer.server.service import Catalogue, Service

    with listener:
        loaded = model.load()
        catalogue = Catalogue.load(attribute or [], loaded, allow_toxic=allow_toxic)
        service = Service(loaded, catalogue, keywords, vars(helpers))
        app = create_app(service, api_key=api_key, local_only=is_loopback(host), playground=playground)
        url_host = f"[{host}]" if ":" in host else host
        tell(f"Serving {service.name} at http://{url_host}:{listener.getsockname()[1]}")
        Server(app, service).run([listener])
