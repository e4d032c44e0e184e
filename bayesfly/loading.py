"""Read a checkpoint, of a learner or of the estimator."""

from typing import Any

from torch import nn

from bayesfly.inference.checkpoint import container, snapshot
from bayesfly.inference.rules.base import Rule


def load(
    path: container.FilePath, model: nn.Module | None = None, *, rule: Rule | None = None
) -> Any:
    """Bring back the `Learner` or `FlyClassifier` that ``save`` wrote, running no stored code.

    Training goes on bit for bit as if it had not stopped. What was saved as ``extra`` is the
    result's ``extra`` attribute (``extra_`` on the estimator).

    Args:
        path: The checkpoint.
        model: Receives the weights, and decides the device. It is needed for an architecture of
            your own. By default the model is built on the CPU.
        rule: The rule object, if it is one of your own.

    Raises:
        ValueError: The file is damaged, comes from a newer release, or does not fit ``model``.

    >>> import tempfile, bayesfly
    >>> learner = bayesfly.Learner(bayesfly.models.BayesianMLP([4, 8, 2]), N=1000)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     learner.save(f"{folder}/run.safetensors", extra={"day": 3})
    ...     back = load(f"{folder}/run.safetensors")
    >>> back.rule.N, back.extra
    (1000, {'day': 3})
    """
    contents, tensors = container.read(path)
    with container.understood(path):
        learner = snapshot.restore(contents, tensors, model, rule)
        if contents["kind"] == "learner":
            return learner
        from bayesfly.estimator import FlyClassifier

        return FlyClassifier._restore(learner, contents["estimator"], tensors)
