"""Load examples/service.py with four clients on loopback, and restart it on the way."""

import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import bayesfly
from evaluation.common import report, sweep

CLIENTS, LATE_BY, PATIENCE = 4, 20, 120
CENTRES = 1.5 * np.eye(3, 4)


class Server:
    """The example in a process of its own, on whichever port is free."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.start()

    def start(self) -> None:
        script = Path(__file__).parents[2] / "examples" / "service.py"
        command = [sys.executable, str(script), str(self.checkpoint), "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout is not None
        with self.process.stdout as output:
            self.port: int | None = int(output.readline().split()[-1])

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(PATIENCE)
        self.port = None

    def post(self, path: str, request: dict[str, Any]) -> dict[str, Any]:
        """Send the request until it is answered."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if (port := self.port) is not None:
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
                try:
                    connection.request("POST", path, json.dumps(request))
                    return json.load(connection.getresponse())
                except (OSError, http.client.HTTPException):
                    pass
                finally:
                    connection.close()
            time.sleep(0.05)
        raise TimeoutError(f"the service did not answer {path}")


def client(server: Server, number: int, until: list[float]) -> list[tuple[int, int]]:
    """Each event's label and prediction. Labels are sent late, and every tenth one twice."""
    rng, late = np.random.default_rng(number), deque[dict[str, Any]]()
    events: list[tuple[int, int]] = []
    while (sending := time.monotonic() < until[0]) or late:
        if sending:
            y, name = int(rng.integers(3)), f"{number}-{len(events)}"
            x = rng.normal(CENTRES[y], 0.4).tolist()
            events.append((y, server.post("/predict", {"id": name, "x": x})["label"]))
            late.append({"id": name, "y": y})
        if len(late) > LATE_BY or not sending:
            label = late.popleft()
            for _ in range(2 if rng.random() < 0.1 else 1):
                server.post("/label", label)
    return events


def main(argv: list[str] | None = None) -> None:
    args = sweep.parser(__doc__).parse_args(argv)
    seconds = 2 if args.tiny else 60
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as pool:
        server = Server(Path(folder, "service.safetensors"))
        until = [time.monotonic() + seconds + PATIENCE]
        try:
            clients = [pool.submit(client, server, number, until) for number in range(CLIENTS)]
            time.sleep(seconds / 2)
            server.stop()
            server.start()
            until[0] = time.monotonic() + seconds / 2
            labels, predicted = np.concatenate([future.result() for future in clients]).T
        finally:
            until[0] = 0
            server.stop()
        learner = bayesfly.load(server.checkpoint)
    counts = np.bincount(labels, minlength=3), learner.model.head.class_counts.round().astype(int)
    sent, learned = (", ".join(f"{n:,}" for n in side) for side in counts)
    rows = [
        ["labels sent, by class", sent],
        ["labels learned, by class", learned],
        ["events left waiting", str(len(learner.extra))],
        ["accuracy of the answers", f"{np.mean(labels == predicted):.1%}"],
    ]
    header = [f"{CLIENTS} clients for {seconds} seconds, and one restart", ""]
    report.finish(
        args, "service_load", report.table(header, rows), "inference.robustness.service_load"
    )


if __name__ == "__main__":
    main()
