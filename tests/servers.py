"""Loopback servers: ours, and stand-ins for an LLM endpoint and the corpora's hosts."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from dlmsteer.server.app import Server, create_app


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(service, port=0, **options):
    """Yield the address of dlmsteer's own server."""
    server = Server(create_app(service, **options), service)
    with socket.create_server(("127.0.0.1", port)) as listener:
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
    """Set `reply(system, texts)` to script it, and `failures` to make that many requests fail first.

    A reply that is a number is the status of an error.
    """

    def __init__(self):
        self.requests, self.failures, self.finish_reason = [], 0, "stop"
        self.reply = lambda system, texts: "unsure"

    def __call__(self, body):
        if self.failures:
            self.failures -= 1
            return 429, b'{"error": {"message": "slow down"}}'
        system, user = (message["content"] for message in json.loads(body)["messages"])
        self.requests.append((system, json.loads(user)))
        if isinstance(reply := self.reply(system, json.loads(user)), int):
            return reply, b'{"error": {"message": "not this one", "code": "content_filter"}}'
        message = {"role": "assistant", "content": reply}
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        return 200, json.dumps({"choices": [choice]}).encode()
