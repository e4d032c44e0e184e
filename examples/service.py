"""A service on loopback that predicts, takes late labels, and survives a restart.

POST /predict  {"id": "a7", "x": [0.1, 2.3, -1.0, 0.4]}  ->  {"label": 2, "probs": [...], ...}
POST /label    {"id": "a7", "y": 2}                      ->  {"learned": true}

A client may send a label again until it is answered: only the first one is learned.
"""

import argparse
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import bayesfly
from bayesfly import models

MOST_WAITING = 100_000  # events without a label. Beyond that, the oldest is dropped.


class Service:
    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        if checkpoint.exists():
            self.learner = bayesfly.load(checkpoint)
        else:
            self.learner = bayesfly.Learner(models.FlyModel(4, 3, head="full", kenyon_cells=500))
        self.waiting: dict[str, list[float]] = self.learner.extra or {}
        self.learner.predict([0.0] * 4)  # loads the kernels before the first request
        self.lock = threading.Lock()  # for `waiting`: the learner needs none

    def predict(self, request: dict[str, Any]) -> dict[str, Any]:
        found = self.learner.predict([request["x"]])
        with self.lock:
            self.waiting[str(request["id"])] = request["x"]
            if len(self.waiting) > MOST_WAITING:
                del self.waiting[next(iter(self.waiting))]
        return {"label": int(found.labels[0]), "probs": found.probs[0].tolist()}

    def label(self, request: dict[str, Any]) -> dict[str, Any]:
        with self.lock:
            if (x := self.waiting.get(str(request["id"]))) is not None:
                self.learner.step([x], [request["y"]])  # a refused label leaves the event waiting
                del self.waiting[str(request["id"])]
        return {"learned": x is not None}

    def save(self) -> None:
        with self.lock:  # the events that wait and what was learned go into one file
            self.learner.save(self.checkpoint, extra=self.waiting)


def serve(service: Service, port: int) -> None:
    calls = {"/predict": service.predict, "/label": service.label}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            try:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, answer = 200, calls[self.path](request)
            except (KeyError, TypeError, ValueError) as error:
                status, answer = 400, {"error": f"{type(error).__name__}: {error}"}
            body = json.dumps(answer).encode()
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.daemon_threads = False  # so that closing waits for the requests in progress
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: threading.Thread(target=server.shutdown).start())
        print(f"Listening on port {server.server_port}", flush=True)
        server.serve_forever()
    service.save()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Predict, and learn from late labels.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    args = parser.parse_args()
    serve(Service(args.checkpoint), args.port)
