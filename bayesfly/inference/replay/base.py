"""The base class of all kinds of replay."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bayesfly.common import checks
from bayesfly.common.batch import Inputs
from bayesfly.likelihoods.base import Likelihood

MAX_ROWS = 1000


class Learned(NamedTuple):
    """Real rows that the model has just learned. The arrays are lent: copy what you keep.

    Attributes:
        x: The model's inputs, or its frozen encoder's features.
        y: Their targets.
        before: How many rows came before these.
        chance: A uniform random number for each row, fixed by the seed and its place in the stream.
        window: The rule's memory window, in rows.
        probs: What the model predicted for class labels before it learned them, else None.
        batch: The rows of a step.
    """

    x: np.ndarray
    y: np.ndarray
    before: int
    chance: np.ndarray
    window: float
    probs: np.ndarray | None
    batch: int = 1


class Replay(ABC):
    """What is remembered of the stream, and what is rehearsed. It knows no rule and no backend.

    Subclass it and write `remember` and `draw`. Keep what you remember in ``memory``, which
    checkpoints store. Rehearsed rows join the step of the real ones, so they do not age the window.

    Args:
        rows: Rehearsed rows for each real one.

    Attributes:
        name: What checkpoints and messages call it. By default, the class's name.
        memory: NumPy arrays by name.
        seen: The real rows that have passed.

    >>> class Latest(Replay):
    ...     def remember(self, learned):
    ...         self.memory = {"x": learned.x[-1:].copy(), "y": learned.y[-1:].copy()}
    ...
    ...     def draw(self, count, rng):
    ...         return self.memory["x"].repeat(count, 0), self.memory["y"].repeat(count, 0)
    >>> Latest(rows=2)
    Latest(rows=2)
    """

    name: ClassVar[str] = "replay"
    _ahead: ClassVar[int] = 32  # the most real rows for which rehearsed ones are drawn at once
    _period: ClassVar[int] = 1  # it starts or stops `_resting` only at multiples of so many rows

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self, rows: int = 1) -> None:
        self.rows = checks.count("rows", rows, maximum=MAX_ROWS)
        self.memory: dict[str, np.ndarray] = {}
        self.seen = 0

    @abstractmethod
    def remember(self, learned: Learned) -> None:
        """Take in rows: ``learned.x`` and ``.y``, with a random number each in ``.chance``.

        They come in blocks of any length, which should make no difference to the memory.
        """

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """``count`` inputs and their targets. It is not called before the first `remember`."""

    @property
    def nbytes(self) -> int:
        """The size of its memory."""
        return sum(array.nbytes for array in self.memory.values())

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, by default read from the attributes of the same names."""
        return checks.constructor_arguments(self)

    @property
    def _rehearsed(self) -> int:
        # The rows that a step gains for each real one.
        return self.rows

    @property
    def _resting(self) -> bool:
        # Whether the next step rehearses nothing.
        return not self.seen

    def _steps_alike(self, y: np.ndarray, batch: int, window: float) -> int:
        # How many of the steps with these targets come before `_resting` changes.
        return 1 if self._resting else len(y) // batch

    def _accepts(self, x: Inputs, y: np.ndarray, classes: int) -> bool:
        # Whether it takes part in the steps of these rows. It may also refuse them, by raising.
        if not isinstance(x, np.ndarray):
            raise ValueError(
                "replay needs each input as one array, not a dict or tuple. Behind a frozen "
                "encoder, a fly model rehearses that encoder's features"
            )
        self._check(x, y)
        return True

    def _remember_past(self, learned: Learned, classes: int) -> None:
        # Take in rows that the model learned elsewhere, and that the stream may never bring.
        self.remember(learned)

    def _check(self, x: np.ndarray, y: np.ndarray) -> None:  # noqa: B027
        # Refuse rows that cannot be remembered, before they are learned.
        pass

    def _loss(self, likelihood: Likelihood) -> Likelihood:
        # What the backends descend.
        return likelihood

    def _join_targets(
        self, real: np.ndarray, drawn: np.ndarray, outputs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        # Real and drawn targets in one form, which is the one that `_loss` reads.
        return real, drawn

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copies, since joblib may have mapped the arrays read-only.
        vars(self).update(state, memory={k: np.array(a) for k, a in state["memory"].items()})

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.options().items())
        return f"{type(self).__name__}({listed})"
