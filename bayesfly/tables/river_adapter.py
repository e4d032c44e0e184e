"""The estimators as River's own kinds, for its pipelines, metrics and ``progressive_val_score``."""

import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
import torch
from river import base
from river.utils import dataframe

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

    def learn_many(self, X: Any, y: Any, w: Any = 1.0) -> None:
        """``w`` is one weight for all rows, or one for each."""
        weights = np.full(len(y), w) if np.ndim(w) == 0 else w
        self.estimator.partial_fit(X, y, sample_weight=weights)

    def __getstate__(self) -> dict[str, Any]:
        """River expects the same state to give the same bytes, which torch's pickles do not."""
        _ByValue(buffer := io.BytesIO()).dump(self.estimator)
        return vars(self) | {"estimator": buffer.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, estimator=pickle.loads(state["estimator"]))

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"seed": 0}

    def _unit_test_skips(self) -> set[str]:
        """A batch tells the estimator how late labels come, so it is no loop of `learn_one`."""
        return {"check_learn_many_matches_learn_one"}

    @property
    def _has_learned(self) -> bool:
        return bool(self.estimator.__sklearn_is_fitted__())


def _series(values: Any, X: Any) -> Any:
    """A column of the same library as the frame ``X``, and with its index."""
    return dataframe.to_native_series(values, name=None, like=nw.from_native(X, eager_only=True))


class FlyClassifier(_Adapter, base.MiniBatchClassifier):
    """`bayesfly.FlyClassifier` as a classifier of River's. ``estimator`` is the one that learns."""

    _kind = "FlyClassifier"

    @property
    def _multiclass(self) -> bool:
        return True

    def predict_proba_one(self, x: dict[Any, Any], **_: Any) -> dict[Any, float]:
        return dict(self.estimator.predict_proba_one(x))

    def predict_proba_many(self, X: Any) -> Any:
        """A frame with a column for each label, and so with none before the first label."""
        estimator, columns = self.estimator, {}
        if self._has_learned:
            labels, probs = estimator.classes_.tolist(), estimator.predict_proba(X)
            columns = dict(zip(labels, probs.T, strict=True))
        return dataframe.to_native_frame(columns, like=nw.from_native(X, eager_only=True))

    def predict_many(self, X: Any) -> Any:
        return _series(self.estimator.predict(X) if self._has_learned else [None] * len(X), X)


class FlyRegressor(_Adapter, base.MiniBatchRegressor):
    """`bayesfly.FlyRegressor` as a regressor of River's. ``estimator`` is the one that learns."""

    _kind = "FlyRegressor"

    def predict_one(self, x: dict[Any, Any]) -> Any:
        """Before any target it says 0, as River's regressors do: its metrics need a number."""
        found = self.estimator.predict_one(x)
        return 0.0 if found is None else found

    def predict_many(self, X: Any) -> Any:
        return _series(self.estimator.predict(X) if self._has_learned else np.zeros(len(X)), X)
