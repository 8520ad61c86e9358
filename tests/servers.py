"""Loopback servers: ours, and stand-ins for an LLM endpoint and the corpora's hosts."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import uvicorn

from dlmsteer.serving.app import create_app


@contextmanager
def running(service, **options):
    """Yield the address of dlmsteer's own server."""
    server = uvicorn.Server(
        uvicorn.Config(create_app(service, **options), log_level="warning", timeout_graceful_shutdown=1)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(respond):
    """Yield the address of a server that answers with `respond(body) -> (status, bytes)`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            status, content = respond(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Llm:
    """Set `reply(system, texts)` to script it, and `failures` to make that many requests fail first."""

    def __init__(self):
        self.requests, self.failures = [], 0
        self.reply = lambda system, texts: "unsure"

    def __call__(self, body):
        if self.failures:
            self.failures -= 1
            return 429, b'{"error": {"message": "slow down"}}'
        system, user = (message["content"] for message in json.loads(body)["messages"])
        self.requests.append((system, json.loads(user)))
        message = {"role": "assistant", "content": self.reply(system, json.loads(user))}
        return 200, json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
