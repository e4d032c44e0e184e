"""Plan a comparison: read its methods, choose their arguments, and gather their runs."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.data import Scenario, Task
from bayesfly.evaluation.comparison.execution import execute
from bayesfly.evaluation.comparison.run import Job, Run
from bayesfly.evaluation.comparison.table import Comparison


class _Method(NamedTuple):
    factory: Callable[..., nn.Module]
    arguments: dict[str, Any]
    candidates: list[dict[str, Any]]  # for further arguments


def compare(
    methods: Mapping[Any, Any],
    scenario: Any,
    *,
    model: Callable[..., nn.Module] | None = None,
    seeds: int | Iterable[int] = 3,
    unfamiliar: Any = None,
    validation: Any = 0.2,
    folder: str | os.PathLike[str] | None = None,
    n_jobs: int | None = None,
    threads: int = 1,
    progress: bool | None = None,
) -> Comparison:
    """Train each method under each seed, and gather its figures with their standard errors.

    A run that fails gives a warning, and the others go on. Only if all fail is that an error.

    Args:
        methods: By name, a rule or a dict of `fit_stream`'s arguments. A dict may also have its own
            ``"model"``, and a ``"search"``: a dict from arguments to the values to choose from. A
            pair ``(model, arguments)`` does too.
        scenario: A `Scenario`, a `Dataset`, or a function from the seed to either.
        model: A function that builds a new model. It gets the seed if it needs an argument, and
            torch is seeded for it either way.
        seeds: How many, or which.
        unfamiliar: Inputs of another kind, for the OOD figures. They go through the last task's
            ``transform``, and are held against its test set.
        validation: The share of each task's training arrays on which a ``"search"`` is scored,
            under the first seed. Or a scenario of your own for it.
        folder: Where each finished run is stored, so that a further call does only the others. A
            run is done again if its model, arguments, data or your own classes' code have changed.
        n_jobs: Processes, as in joblib. Under ``joblib.parallel_config`` any backend does, as Dask.
        threads: Of each run. Results repeat only at the same number.
        progress: Whether to show a bar. By default, in terminals and notebooks only.

    >>> from bayesfly import data, models
    >>> tasks = data.permuted(data.load("mnist", sample=True), tasks=2, seed=0)
    >>> found = compare({"MESU": "mesu"}, tasks, model=lambda: models.BayesianMLP([784, 50, 10]))
    >>> list(found["MESU"][0].figures)
    ['accuracy', 'forgetting', 'ECE', 'seconds']
    """
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError("methods must be a dict from names to rules, or to fit_stream's arguments")
    read = {str(name): _method(name, given, model) for name, given in methods.items()}
    if len(read) < len(methods):
        raise ValueError("two of the methods' names are the same as text")
    listed = seeds if isinstance(seeds, Iterable) else range(checks.count("seeds", seeds))
    scenarios = {seed: _scenario(scenario, seed) for seed in map(checks.draw_seed, listed)}
    if not scenarios:
        raise ValueError("seeds is empty")
    job = partial(Job, threads=checks.count("threads", threads))
    run = partial(
        execute, folder=None if folder is None else Path(folder), n_jobs=n_jobs, progress=progress
    )

    chosen: dict[str, dict[str, Any]] = {}
    failures: dict[str, str] = {}
    if trials := [(n, more) for n, method in read.items() for more in method.candidates]:
        first = next(iter(scenarios))
        held_out = _validation(scenarios[first], validation, first)
        jobs = [
            job(read[n].factory, read[n].arguments | m, held_out, None, first) for n, m in trials
        ]
        chosen, failures = _best(trials, run(jobs))

    wanted = [(name, seed) for name in read if name not in failures for seed in scenarios]
    jobs = [
        job(read[n].factory, read[n].arguments | chosen.get(n, {}), scenarios[s], unfamiliar, s)
        for n, s in wanted
    ]
    runs: dict[str, list[Run]] = {name: [] for name in read}
    for (name, _), outcome in zip(wanted, run(jobs), strict=True):
        if isinstance(outcome, Run):
            runs[name].append(outcome)
        else:
            failures.setdefault(name, outcome)
    if failures and not any(runs.values()):
        name, trace = next(iter(failures.items()))
        raise RuntimeError(f"every run failed. This is from {name!r}:\n{trace}")
    for name, trace in failures.items():
        checks.warn(
            f"{name!r} failed with {trace.splitlines()[-1]}. See .failures for the traceback."
        )
    return Comparison(runs, chosen, failures)


def _method(name: Any, given: Any, shared: Any) -> _Method:
    if isinstance(given, tuple) and len(given) == 2:
        shared, given = given
    arguments = dict(given) if isinstance(given, Mapping) else {"rule": given}
    factory, search = arguments.pop("model", shared), arguments.pop("search", {})
    if not callable(factory) or isinstance(factory, nn.Module):
        raise TypeError(
            f"{name!r} needs a function that builds its model, since each run starts anew: "
            "pass model=lambda: BayesianMLP(...)"
        )
    if "seed" in arguments:
        raise ValueError(f"{name!r} names a seed: give the seeds to compare as seeds=")
    if not isinstance(search, Mapping) or not all(
        isinstance(values, list | tuple | range | np.ndarray) and len(values)
        for values in search.values()
    ):
        raise TypeError(f"the search of {name!r} must give a list of values for each argument")
    lists = [v.tolist() if isinstance(v, np.ndarray) else v for v in search.values()]
    grid = [dict(zip(search, values, strict=True)) for values in itertools.product(*lists)]
    return _Method(factory, arguments, grid if search else [])


def _scenario(given: Any, seed: int) -> Scenario:
    given = given(seed) if callable(given) else given
    found = Scenario(given if isinstance(given, Scenario | list) else [given])
    if any(isinstance(part, Iterator) for task in found for part in (task._train, task._test)):
        raise TypeError(
            "a task is an iterator, which the first run would use up: give a function that makes it"
        )
    return found


def _validation(scenario: Scenario, given: Any, seed: int) -> Scenario:
    if not isinstance(given, int | float):
        return _scenario(given, seed)
    if not 0 < given < 1:
        raise ValueError(f"validation must lie between 0 and 1, got {given}")
    if not isinstance(scenario[0].train, tuple):
        raise TypeError(
            "only arrays (X, y) can be split for a search: pass a scenario as validation="
        )
    return Scenario(
        Task(*(partial(_part, task, given, held) for held in (False, True)), head=task.head)
        for task in scenario
    )


def _part(task: Task, share: float, held: bool) -> tuple[Any, ...]:
    """A task's training rows on one side of the split, in their order."""
    parts = [np.asarray(part) if isinstance(part, list) else part for part in task.train]
    ranks = np.random.default_rng(0).permutation(len(parts[1]))
    return tuple(part[(ranks < share * len(ranks)) == held] for part in parts)


def _best(
    trials: list[tuple[str, dict[str, Any]]], outcomes: list[Run | str]
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Each method's best candidate, or a traceback if all of its candidates failed."""
    chosen: dict[str, dict[str, Any]] = {}
    failures: dict[str, str] = {}
    scores: dict[str, float] = {}
    for (name, candidate), outcome in zip(trials, outcomes, strict=True):
        if isinstance(outcome, str):
            failures.setdefault(name, outcome)
        elif (score := np.nanmean(outcome.accuracy_matrix[-1])) > scores.get(name, -np.inf):
            chosen[name], scores[name] = candidate, score
    return chosen, {name: trace for name, trace in failures.items() if name not in chosen}
