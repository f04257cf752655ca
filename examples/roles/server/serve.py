"""A model server. `GET /predict/X` gives the model's output for X, and `/health` says that it is up."""

from __future__ import annotations

import argparse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def model(x: float) -> float:
    return 3 * x + 1


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        answer = "ok" if self.path == "/health" else str(model(float(self.path.split("/")[-1])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each request would drown the trainer's output."""


parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, required=True)
ThreadingHTTPServer(("", parser.parse_args().port), Handler).serve_forever()
