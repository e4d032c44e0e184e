"""Trials of accuracy, coverage and false alarms, over scenarios, scales and epochs."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

import bayesfly
from evaluation.trials import oracles
from evaluation.trials.networks import streams, subjects
from evaluation.trials.networks.streams import Problem, Stream
from evaluation.trials.networks.subjects import SUBJECTS, Subject
from evaluation.trials.runner import Trial

ROWS = {1: 4500, 20: 400}  # for each number of epochs
_REFERENCE_ROWS = 300  # about how many rows a model's thresholds rest on


def alarms(familiar: np.ndarray, far: np.ndarray, independent: float) -> None:
    """At 0.95, the share of familiar rows that is flagged is 5%, and that of far rows over 85%."""
    rate, slack = np.mean(familiar > 0.95), oracles.STANDARD_ERRORS * np.sqrt(0.0475 / independent)
    oracles.require(max(0.05 - slack, 0.005) <= rate <= 0.05 + slack, f"{rate:.1%} false alarms")
    oracles.require(np.mean(far > 0.95) >= 0.85, f"flags {np.mean(far > 0.95):.1%} of the far rows")


def judge(model: nn.Module, stream: Stream, problem: Problem, seed: int, share: float) -> None:
    """The model's thresholds rest on that ``share`` of its rows."""
    found, far = (bayesfly.predict(model, x, 16, seed) for x in (problem.test_x, problem.far_x))
    y, independent = problem.test_y, min(share * len(problem.y), _REFERENCE_ROWS)
    if stream.regression:
        oracles.finite(found.total, "variances")
        losses = [np.square(answer - y) / y.var() for answer in (found.mean, problem.best)]
        low, high = found.interval(0.9)
        inside = (low <= y) & (y <= high)
    else:
        oracles.probabilities(found.probs)
        losses = [(answer != y).astype(float) for answer in (found.labels, problem.best)]
        inside = found.sets(0.9)[np.arange(len(y)), y]
    oracles.not_much_worse(losses[0], losses[1], 0.2, "for the best answers")
    oracles.covers(inside, 0.9, independent=independent)
    alarms(found.ood_score, far.ood_score, independent)


def learned_here(subject: Subject, stream: Stream, epochs: int, seed: int) -> None:
    problem = stream.problem(seed, ROWS[epochs])
    share = 1 / 4 if epochs == 1 or stream.regression else 1 / 10
    judge(subject.fitted(stream, problem, seed, epochs), stream, problem, seed, share)


def learned_elsewhere(stream: Stream, convert: bool, seed: int) -> None:
    problem = stream.problem(seed, 2000)
    torch.manual_seed(seed)
    network = subjects.plain(stream.width, 1 if stream.regression else streams.CLASSES)
    x, y = torch.tensor(problem.x).float(), torch.tensor(problem.y)
    loss, y = (
        (nn.MSELoss(), y.float()[:, None]) if stream.regression else (nn.CrossEntropyLoss(), y)
    )
    optimizer = torch.optim.SGD(network.parameters(), 0.03, momentum=0.9)
    for rows in torch.randint(len(y), (150, 64)):
        optimizer.zero_grad()
        loss(network(x[rows]), y[rows]).backward()
        optimizer.step()
    model = subjects.converted(network) if convert else network
    likelihood = "gaussian" if stream.regression else None
    bayesfly.fit_posterior(model, problem[:2], likelihood=likelihood, seed=seed)
    judge(model, stream, problem, seed, 1 / 5)


def _streams() -> Iterator[tuple[str, Stream]]:
    for regression, (name, width) in itertools.product((False, True), streams.WIDTHS.items()):
        scenarios = streams.REGRESSION_SCENARIOS if regression else streams.CLASS_SCENARIOS
        for scenario, scale in itertools.product(scenarios, streams.SCALES):
            target = "numbers" if regression else "classes"
            yield f"{target}/{name}/{scenario}/{scale}", Stream(regression, width, scenario, scale)


def _applies(subject: Subject, stream: Stream, epochs: int) -> bool:
    """Epochs over a stream that changes would bring the past back, and leave no right answer."""
    changes = stream.scenario in ("new-inputs", "new-labels", "noisier")
    return (
        (subject.own or stream.scale == "standard")
        and (subject.regresses or not stream.regression)
        and (subject.forgets or stream.scenario not in ("new-labels", "noisier"))
        and (epochs == 1 or (subject.forgets and not changes))
    )


def trials() -> Iterator[tuple[str, Trial]]:
    for name, stream in _streams():
        for subject, epochs in itertools.product(SUBJECTS, ROWS):
            if _applies(subject, stream, epochs):
                trial = partial(learned_here, subject, stream, epochs)
                yield f"networks/{name}/epochs-{epochs}/{subject.name}", trial
        if stream.scale == "standard" and stream.scenario in ("shuffled", "in-turn", "imbalanced"):
            for kind in ("plain", "converted"):
                trial = partial(learned_elsewhere, stream, kind == "converted")
                yield f"networks/{name}/fit-posterior/{kind}", trial
