"""Run an experiment's jobs in parallel, store each result as it comes, and resume after a kill."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import joblib
import torch
from threadpoolctl import threadpool_limits

Settings = dict[str, Any]
BFLOAT16 = "mixed precision, which is faster on hardware that has it"


def parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that every script has."""
    found = argparse.ArgumentParser(description=description)
    add = found.add_argument
    add("--tiny", action="store_true", help="a check that takes seconds, and needs no data")
    add("--out", type=Path, default=Path("runs"), help="folder for results (default: runs)")
    add("--publish", action="store_true", help="rewrite this script's tables and plots in the docs")
    return found


def sweep_parser(
    description: str | None, seeds: int = 3, full: bool = False
) -> argparse.ArgumentParser:
    """The flags of the scripts that run many jobs."""
    found = parser(description)
    add = found.add_argument
    add("--seeds", type=int, default=seeds, help=f"runs of each setting (default: {seeds})")
    add("--jobs", type=int, default=1, help="processes, of one thread each (default: 1)")
    add("--dask", metavar="ADDRESS", help="a Dask scheduler, or 'local' to start --jobs workers")
    add("--fresh", action="store_true", help="run again what is already stored")
    if full:
        add("--full", action="store_true", help="the paper's whole protocol, not the reduced one")
    return found


def run(
    job: Callable[..., dict[str, Any]],
    settings: list[Settings],
    name: str,
    args: argparse.Namespace,
) -> list[dict[str, Any]]:
    """``job(**setting)`` for each setting, merged with that setting. Stored results are reused."""
    folder = args.out / name
    store = joblib.Memory(folder, verbose=0).cache(_result, ignore=["found"])
    stored = [store.check_call_in_cache(job.__name__, setting) for setting in settings]
    due = [index for index in range(len(settings)) if args.fresh or not stored[index]]
    print(f"{name}: {len(due)} to run, {len(settings) - len(due)} stored in {folder}", flush=True)
    calls = [joblib.delayed(_one_thread)(index, job, settings[index]) for index in due]
    with _backend(args):
        for index, result in joblib.Parallel(batch_size=1, return_as="generator_unordered")(calls):
            store.call(job.__name__, settings[index], found=result)
            print(f"  finished {settings[index]}", flush=True)
    return [store(job.__name__, setting) for setting in settings]


def select(results: list[dict[str, Any]], **wanted: Any) -> list[dict[str, Any]]:
    return [r for r in results if all(r[key] == value for key, value in wanted.items())]


def _result(job: str, setting: Settings, found: dict[str, Any] | None = None) -> dict[str, Any]:
    """This is cached, and not the job, since a cluster's workers need not share our disk."""
    if found is None:
        raise SystemExit(f"the stored result of {job} at {setting} is damaged: run with --fresh")
    return setting | found


def _one_thread(index: int, job: Callable[..., Any], setting: Settings) -> tuple[int, Any]:
    """Results repeat only at equal thread counts, so every job gets one, wherever it runs."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        return index, job(**setting)


@contextmanager
def _backend(args: argparse.Namespace) -> Iterator[None]:
    if args.dask is None:
        with joblib.parallel_config(n_jobs=args.jobs):
            yield
        return
    from dask.distributed import Client

    local = {"n_workers": args.jobs, "threads_per_worker": 1, "dashboard_address": None}
    client = Client(**local) if args.dask == "local" else Client(args.dask)
    with client, joblib.parallel_config(backend="dask", n_jobs=-1):
        yield
