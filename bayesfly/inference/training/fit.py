"""The main call."""

from collections.abc import Callable
from typing import Any

from torch import nn

from bayesfly.common import checks
from bayesfly.inference.replay import registry as replays
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training.learner import Learner
from bayesfly.inference.training.result import FitResult
from bayesfly.likelihoods import registry as likelihoods


def fit_stream(
    model: nn.Module,
    stream: Any,
    rule: str | Rule | None = None,
    *,
    batch_size: int | None = None,
    epochs: int = 1,
    batched: bool | None = None,
    task: int | str | None = None,
    samples: int | None = None,
    likelihood: likelihoods.Choice = None,
    noise: float | None = None,
    seed: int | None = None,
    engine: str | None = None,
    progress: bool | None = None,
    evaluate: int | str | None = None,
    callback: Callable[[Learner], object] | None = None,
    every: int | None = None,
    on_bad: str | None = None,
    budget: float | None = None,
    replay: replays.Choice = None,
    **rule_options: Any,
) -> FitResult[Learner]:
    """Train ``model`` in place on a stream, in order, on the model's device.

    The model keeps its rule with that rule's options and state, its replay, and ``batch_size``,
    ``samples``, ``seed``, ``engine``, ``on_bad`` and ``budget``. A further call goes on with them,
    exactly as one call would. An argument that is given replaces the kept one.

    Args:
        model: Any ``nn.Module`` that maps rows to (rows, outputs).
        stream: A tuple ``(X, y)`` of arrays, an iterable of ``(x, y)`` samples or batches, or a
            `Scenario`. An iterable's next item is pulled only after the last one is learned.
        rule: A rule's name, or a `Rule`. None is the model's own, with rehearsal of any class
            that stops appearing. A named rule is that rule alone.
        batch_size: Samples a step. By default 1, or the size of each batch that is yielded.
        epochs: Passes over the stream, or over each task of a scenario.
        batched: Whether an iterable's items are batches, for when their shapes leave it open.
        task: The head of a `MultiHead`. A scenario picks heads by itself.
        samples: Draws from the posterior at each step, and in a scenario's tests. By default 10,
            but only 1 at each step of a module in which each draw costs a whole pass.
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"gaussian"``, or a `Likelihood`. None
            keeps the model's.
        noise: In regression, the targets' standard deviation. By default it is learned.
        seed: Keys the noise. By default it is drawn from torch's generator.
        engine: ``"auto"``, the default, ``"fused"`` or ``"autograd"``.
        progress: Whether to show a bar. By default, in terminals and notebooks only.
        evaluate: After each task, test the last so many, or ``"all"``. By default all in a scenario
            of up to 20 tasks, else the last five.
        callback: Called with the learner every ``every`` steps, or else at each task's end.
        every: Steps between callbacks.
        on_bad: ``"raise"``, the default, keeps the steps before a bad batch and raises. ``"skip"``
            counts the batch and goes on. Either way that batch changes nothing.
        budget: The share of the labels to learn from. The rows that the model is least sure of are
            chosen as they pass, and the others' labels are never read.
        replay: ``"gaussian"``, ``"reservoir"``, ``"der++"``, or a `Replay`: rows to rehearse beside
            the stream's, so that old classes are kept. False is none.
        **rule_options: The rule's hyper-parameters, such as ``N`` or ``lr``.

    >>> from bayesfly import data, models
    >>> mnist = data.load("mnist", sample=True)
    >>> model = models.BayesianMLP([784, 50, 10], seed=0)
    >>> result = fit_stream(model, mnist.train, rule="mesu", N=300000, seed=0)
    >>> result.steps, result.engine
    (4000, 'fused')
    """
    learner = Learner(
        model,
        rule,
        batch_size=batch_size,
        samples=samples,
        likelihood=likelihood,
        noise=noise,
        seed=seed,
        engine=engine,
        on_bad=on_bad,
        budget=budget,
        replay=replay,
        **rule_options,
    )
    result = learner.fit(
        stream,
        epochs=epochs,
        batched=batched,
        task=task,
        progress=progress,
        evaluate=evaluate,
        callback=callback,
        every=every,
    )
    if learner.rule.needs_boundaries and not learner.tasks:
        checks.warn(
            f"The rule {learner.rule.name!r} acts at task boundaries, and this stream had none. "
            "Pass a data.Scenario, or call result.learner.end_task()."
        )
    return result
