"""Run trials in another process, so that one which crashes the interpreter only fails."""

import multiprocessing
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

from evaluation.trials.oracles import OracleError

Trial = Callable[[int], object]  # takes a seed, and raises to fail
Registry = Callable[[], Mapping[str, Trial]]


class Result(NamedTuple):
    name: str
    seed: int
    failure: str | None
    seconds: float = 0.0

    def __str__(self) -> str:
        trial = f"{self.name} seed {self.seed}"
        return (
            f"FAIL {trial}: {self.failure}" if self.failure else f"ok {trial}: {self.seconds:.2f} s"
        )


def attempt(registry: Registry, name: str, seed: int) -> Result:
    """One trial in this process. Any exception fails it, and so does an arithmetic warning."""
    trial, failure, start = registry()[name], None, time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", RuntimeWarning)
        try:
            trial(seed)
        except OracleError as error:
            failure = str(error)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            failure = f"{type(error).__name__} at {place}: {' '.join(str(error).split())[:300]}"
    return Result(name, seed, failure, time.process_time() - start)


def run(registry: Registry, names: Sequence[str], seeds: Sequence[int]) -> Iterator[Result]:
    """Each result as it comes. ``registry`` has to be a function that can be imported."""
    waiting = deque((name, seed) for seed in seeds for name in names)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                while waiting:
                    name, seed = waiting.popleft()
                    yield worker.submit(attempt, registry, name, seed).result()
            except BrokenProcessPool:
                yield Result(name, seed, "the interpreter crashed")
