"""A receiver of notifications on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "hunter2"


class Receiver:
    """`answer` gives the status for each message, and `taken` has those that got 200. It listens while entered."""

    def __init__(self, port=0):
        self.port, self.answer = port, lambda message: 200
        self.taken, self.requests, self.headers = [], [], {}

    @property
    def url(self):
        return f"http://user:{SECRET}@127.0.0.1:{self.port}/{SECRET}?key={SECRET}"

    @property
    def ids(self):
        return [message["id"] for message in self.taken]

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                message = json.loads(body) if body.startswith(b"{") else body
                receiver.requests.append((self.path, self.headers))
                if (status := receiver.answer(message)) is not None:
                    receiver.taken += [message] * (status == 200)
                    self.send_response(status)
                    for name, value in receiver.headers.items():
                        self.send_header(name, value)
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
