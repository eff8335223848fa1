"""A stand-in for an OpenAI-compatible server, on loopback, whose answers a test chooses."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, **choice):
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    return {"choices": [{"message": {"content": text}, **choice}], "usage": usage}


def without_usage(reply):
    """For a function from a request to a text, where prompts are long: `completion` would say that they were cut."""
    return lambda request: (200, {"choices": completion(reply(request))["choices"]})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append(request := {"path": self.path, "key": self.headers["authorization"], **body})
        reply = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
        if (reply := reply(request) if callable(reply) else reply) is None:
            return  # hangs up
        status, body, *headers = reply if isinstance(reply, tuple) else (200, completion(reply))
        server.times.append(time.monotonic())
        with contextlib.suppress(ConnectionError):  # the client has given up
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            for piece in body() if callable(body) else [json.dumps(body)]:
                self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def chat_server():
    """It gives its `replies` in order, and then the last again and again.

    Each is a text, None, (status, body, *headers), or a function from the request to one of those. A body is JSON, or
    a function that yields pieces of text.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.times, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
