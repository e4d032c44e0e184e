"""The estimators as River's own kinds, for its pipelines, metrics and ``progressive_val_score``."""

import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import torch
from river import base

from bayesfly.tables.base import KINDS


class _ByValue(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor:
            return torch.from_numpy, (item.numpy(),)
        return NotImplemented


class _Adapter:
    """What the two adapters share.

    Args:
        head: As in the estimator.
        delay: The same.
        seed: Its ``random_state``.
        options: Its other arguments, as a dict.
    """

    _kind: ClassVar[str]

    def __init__(
        self,
        head: str = "adaptive",
        delay: int = 0,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.head, self.delay, self.seed, self.options = head, delay, seed, options
        self.estimator = KINDS[self._kind](head, delay=delay, random_state=seed, **options or {})

    @classmethod
    def around(cls, estimator: Any) -> Self:
        """An adapter that teaches this very estimator."""
        given, defaults = (
            estimator.get_params(deep=False),
            KINDS[cls._kind]().get_params(deep=False),
        )
        own = [given.pop(name) for name in ("head", "delay", "random_state")]
        options = {name: v for name, v in given.items() if repr(v) != repr(defaults.get(name))}
        new = cls(*own, copy.deepcopy(options) or None)  # type: ignore[call-arg]
        new.estimator = estimator
        return new

    @property
    def drift_detected(self) -> bool:
        return bool(self.estimator.drift_detected)

    def learn_one(self, x: dict[Any, Any], y: Any, w: float = 1.0) -> None:
        self.estimator.learn_one(x, y, None if w == 1 else w)

    def __getstate__(self) -> dict[str, Any]:
        """River expects the same state to give the same bytes, which torch's pickles do not."""
        _ByValue(buffer := io.BytesIO()).dump(self.estimator)
        return vars(self) | {"estimator": buffer.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, estimator=pickle.loads(state["estimator"]))

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"seed": 0}


class FlyClassifier(_Adapter, base.Classifier):
    """`bayesfly.FlyClassifier` as a classifier of River's. ``estimator`` is the one that learns."""

    _kind = "FlyClassifier"

    @property
    def _multiclass(self) -> bool:
        return True

    def predict_proba_one(self, x: dict[Any, Any], **_: Any) -> dict[Any, float]:
        return dict(self.estimator.predict_proba_one(x))


class FlyRegressor(_Adapter, base.Regressor):
    """`bayesfly.FlyRegressor` as a regressor of River's. ``estimator`` is the one that learns."""

    _kind = "FlyRegressor"

    def predict_one(self, x: dict[Any, Any]) -> Any:
        """Before any target it says 0, as River's regressors do: its metrics need a number."""
        found = self.estimator.predict_one(x)
        return 0.0 if found is None else found
