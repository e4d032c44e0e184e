"""Run jobs in parallel, and store each result as it comes."""

import json
import traceback
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from bayesfly.evaluation.comparison.fingerprint import Fingerprints
from bayesfly.evaluation.comparison.run import Job, Run
from bayesfly.inference.checkpoint import files
from bayesfly.inference.training.run import progress_bar

Outcome = dict[str, Any] | str  # a result, or a traceback


def execute(
    jobs: list[Job], folder: Path | None, n_jobs: int | None, progress: bool | None
) -> list[Run | str]:
    """Each job's run, or its traceback. A failure is not stored, and so is tried again."""
    paths = {} if folder is None else _paths(jobs, folder)
    found: dict[int, Outcome] = {
        index: json.loads(path.read_bytes()) for index, path in paths.items() if path.exists()
    }
    due = {index: job for index, job in enumerate(jobs) if index not in found}
    bar = progress_bar(progress, len(due), "run") if due else None
    try:
        for index, outcome in _outcomes(due, n_jobs):
            found[index] = outcome
            if index in paths and not isinstance(outcome, str):
                with files.replacing(paths[index]) as file:
                    file.write(json.dumps(outcome).encode())
            if bar is not None:
                bar.update()
    finally:
        if bar is not None:
            bar.close()
    ordered = (found[index] for index in range(len(jobs)))
    return [outcome if isinstance(outcome, str) else Run._of(outcome) for outcome in ordered]


def _paths(jobs: list[Job], folder: Path) -> dict[int, Path]:
    """Named after all that goes into each job, so that a changed one is never taken as done."""
    folder.mkdir(parents=True, exist_ok=True)
    paths, shared, version = {}, Fingerprints(), metadata.version("bayesfly")
    for index, job in enumerate(jobs):
        try:
            model = job.model()
        except Exception:  # the job will fail in the same way, and say why
            continue
        try:
            own = Fingerprints()((model, sorted(job.arguments.items()), version))
            paths[index] = folder / f"{shared((own, *job[2:]))[:32]}.json"
        except TypeError as error:
            raise TypeError(
                f"folder= has to tell whether the methods or the data have changed, and {error}"
            ) from None
    return paths


def _outcomes(due: dict[int, Job], n_jobs: int | None) -> Iterator[tuple[int, Outcome]]:
    import joblib

    left = dict(due)
    parallel = joblib.Parallel(n_jobs, batch_size=1, return_as="generator_unordered")
    try:
        for index, outcome in parallel(joblib.delayed(_attempt)(*item) for item in due.items()):
            del left[index]
            yield index, outcome
    except BrokenExecutor:  # a worker has died. One job at a time shows whose fault that was.
        for index, job in left.items():
            if len(due) == 1:
                yield index, traceback.format_exc()
            else:
                yield from _outcomes({index: job}, n_jobs)


def _attempt(index: int, job: Job) -> tuple[int, Outcome]:
    try:
        return index, job()
    except Exception:
        return index, traceback.format_exc()
