"""Kill a process while it saves, save on SIGTERM, and feed the reader damaged files. Linux only."""

import os
import resource
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import bayesfly
from bayesfly import data, models
from evaluation.common import report, sweep

MEMORY_CAP = 2**29  # beyond what the process holds already


def kills(path: Path, count: int) -> tuple[int, int]:
    """How many kills left a loadable checkpoint, and how many of them fell inside a write."""
    learner, rng, whole = (
        bayesfly.Learner(models.BayesianMLP([784, 200, 10])),
        np.random.default_rng(0),
        0,
    )
    learner.save(path)
    for _ in range(count):
        ready, announce = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(announce, b"!")
                while True:
                    learner.save(path)
            finally:
                os._exit(1)
        os.read(ready, 1)
        time.sleep(rng.uniform(0, 0.08))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(ready)
        os.close(announce)
        whole += bayesfly.load(path).seed == learner.seed
    return whole, len(list(path.parent.glob(".*.partial")))


def learners() -> list[bayesfly.Learner]:
    """One for each engine, one with a rule's own state, and one with a closed-form head."""
    torch.manual_seed(0)
    layers = nn.Linear(50, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 10)
    return [
        bayesfly.Learner(models.BayesianMLP([50, 200, 10], seed=0), N=2000, seed=0),
        bayesfly.Learner(models.FlyModel(50, 10, kenyon_cells=500, seed=0), "si", seed=0),
        bayesfly.Learner(models.FlyModel(50, 10, head="full", kenyon_cells=300, seed=0), seed=0),
        bayesfly.Learner(nn.Sequential(*layers), "adam", batch_size=50, seed=0),
    ]


def saves_on_sigterm(path: Path, count: int) -> int:
    """How many saves by a handler, each at a random moment of a fit, resumed bit for bit."""
    scenario = data.permuted(data.odours(0, train=500, test=10), tasks=3, seed=0)
    rng, wholes, seconds = np.random.default_rng(0), learners(), []
    for first, whole in zip(learners(), wholes, strict=True):
        first.fit(scenario, evaluate=0)  # compiles
        seconds.append(whole.fit(scenario, evaluate=0).seconds)
    exact = saved = 0
    before = signal.getsignal(signal.SIGTERM)
    for _ in range(20 * count):
        kind = saved % len(wholes)
        learner, whole = learners()[kind], wholes[kind]
        signal.signal(signal.SIGTERM, lambda *_, learner=learner: learner.save(path))  # type: ignore[misc]
        timer = threading.Timer(
            rng.uniform(0, seconds[kind]), os.kill, (os.getpid(), signal.SIGTERM)
        )
        path.unlink(missing_ok=True)
        timer.start()
        learner.fit(scenario, evaluate=0)
        timer.join()
        while not path.exists():
            time.sleep(0.001)
        resumed = bayesfly.load(path)
        if 0 < resumed.position < whole.position:  # else the signal missed the fit
            resumed.fit(scenario, start=resumed.position, evaluate=0)
            saved, exact = saved + 1, exact + (_same(resumed, whole) and _same(learner, whole))
        if saved == count:
            break
    signal.signal(signal.SIGTERM, before)
    return exact


def _same(a: bayesfly.Learner, b: bayesfly.Learner) -> bool:
    ours, theirs = (
        [*side.model.state_dict().values(), *(t for s in side.state.values() for t in s.values())]
        for side in (a, b)
    )
    return a.tasks == b.tasks and all(torch.equal(*pair) for pair in zip(ours, theirs, strict=True))


def damaged(good: bytes, count: int) -> Iterator[bytes]:
    """Flipped bits, cuts, insertions, blanks and wild lengths, half of them in the header."""
    rng, header = np.random.default_rng(0), 8 + int.from_bytes(good[:8], "little")
    while count:
        at, size = int(rng.integers(header if count % 2 else len(good))), int(rng.integers(1, 64))
        head, tail = good[:at], good[at:]
        content = [
            head + bytes([tail[0] ^ 1 << int(rng.integers(8))]) + tail[1:],
            head,
            head + rng.bytes(size) + tail,
            head + bytes(size) + tail[size:],
            head + tail[size:],
            int(2 ** rng.uniform(0, 63)).to_bytes(8, "little") + good[8:],
        ][rng.integers(6)]
        if content != good:
            count -= 1
            yield content


def refusals(path: Path, count: int) -> tuple[int, float]:
    """How many damaged files raised a ValueError that names them, and the longest wait."""
    learner = bayesfly.Learner(models.FlyModel(5, 3, kenyon_cells=200), "si")
    learner.save(path)
    refused, longest, limits = 0, 0.0, resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_CAP, limits[1])
    )
    try:
        for content in damaged(path.read_bytes(), count):
            path.write_bytes(content)
            began = time.perf_counter()
            try:
                bayesfly.load(path)
            except ValueError as error:
                refused += path.name in str(error) and "MemoryError" not in str(error)
            longest = max(longest, time.perf_counter() - began)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    return refused, longest


def main(argv: list[str] | None = None) -> None:
    args = sweep.parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    deaths, files = (4, 100) if args.tiny else (200, 10_000)
    with tempfile.TemporaryDirectory() as folder:
        whole, inside = kills(Path(folder, "killed.safetensors"), deaths)
        exact = saves_on_sigterm(Path(folder, "signalled.safetensors"), deaths)
        refused, longest = refusals(Path(folder, "damaged.safetensors"), files)
    rows = [
        [
            f"{deaths} kills while saving, {inside} of them in the write itself",
            f"{whole} left a checkpoint that loads",
        ],
        [f"{deaths} saves from a SIGTERM handler, in mid-fit", f"{exact} resumed bit for bit"],
        [
            f"{files:,} damaged files, under a {MEMORY_CAP >> 20} MiB cap",
            f"{refused:,} were refused by name, the slowest in {1e3 * longest:.0f} ms",
        ],
    ]
    report.finish(
        args,
        "checkpoint_faults",
        report.table(["fault", "outcome"], rows),
        "inference.robustness.checkpoint_faults",
    )


if __name__ == "__main__":
    main()
