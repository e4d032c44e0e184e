"""Serve a table model: events come in, their labels come late, and the process restarts.

`Service` is what a web framework's handlers would call. ``service.py`` shows the HTTP side.
"""

import random
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import bayesfly

LATE_BY = 200  # events that are answered before one's label is known


class Service:
    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.waiting: dict[str, dict[str, Any]] = {}  # the events that have no label yet
        if checkpoint.exists():
            self.model = bayesfly.load(checkpoint)
            self.waiting = self.model.extra_
        else:
            self.model = bayesfly.FlyClassifier("adaptive", delay=LATE_BY, random_state=0)

    def predict(self, name: str, event: dict[str, Any]) -> str | None:
        answer = self.model.predict_one(event)
        self.waiting[name] = event
        return answer

    def label(self, name: str, outcome: str) -> None:
        if name in self.waiting:  # a label that is sent twice is learned once
            self.model.learn_one(self.waiting[name], outcome)
            del self.waiting[name]

    def save(self) -> None:
        # ``extra`` is JSON, so give times as ISO text. A model needs one label before it can save.
        self.model.save(self.checkpoint, extra=self.waiting)


def parcel(rng: random.Random, heavier: bool) -> tuple[dict[str, Any], str]:
    event: dict[str, Any] = {
        "depot": rng.choice(["north", "south", "east"]),
        "kilos": rng.gauss(16 if heavier else 10, 3),
        "note": rng.choice(["leave at the door", "call before you come", None]),
    }
    risk = event["kilos"] + 5 * (event["depot"] == "east") + rng.gauss(0, 1)
    return event, "late" if risk > 14 else "on time"


def main() -> None:
    rng, on_their_way, hits = random.Random(0), deque[tuple[str, str]](), []
    with tempfile.TemporaryDirectory() as folder:
        service = Service(Path(folder, "parcels.safetensors"))
        for number in range(6000):
            if number == 3000:
                service.save()
                service = Service(service.checkpoint)  # as a new process would
            event, outcome = parcel(rng, heavier=number >= 5300)
            hits.append(service.predict(str(number), event) == outcome)
            on_their_way.append((str(number), outcome))
            if len(on_their_way) > LATE_BY:
                service.label(*on_their_way.popleft())
    print(f"accuracy {sum(hits[3000:]) / 3000:.3f} since the restart")
    print(f"labels learned {service.model.n_samples_seen_}")
    print(service.model.monitor())  # it names the column that has moved


if __name__ == "__main__":
    main()
