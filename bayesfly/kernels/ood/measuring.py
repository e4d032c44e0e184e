"""The sketch's kernel that measures rows. It is traced code, which compiles quickly.

``vectors`` is (clusters, 1 + rank, width): a mean, then directions of unit length. ``stats`` has a
row a cluster, as in `layout`. ``work`` is (2, width), and ``near`` is (2, shortlist).
"""

from collections.abc import Callable, Iterator

from bayesfly.kernels.compiler.simd import F32, F64, I64, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.ood import layout
from bayesfly.kernels.ood.layout import AGE, FAR, LIFETIME, PICKED, REST, TOTAL, VARIANCES

TINY = 1e-30
_FLOOR = 1e-4  # added to every variance, as a share of the mean one
_LANES = 32  # several vectors' worth, so that a sum need not wait for each addition


class Sketch:
    """The clusters and their working memory, as seen from inside a kernel.

    Attributes:
        row: The row at hand, times the gain.
        rest: What is left of it, once a mean and some directions have been taken away.
    """

    def __init__(self, code: Emitter, arrays: list[Array]) -> None:
        self.gain, self._vectors, self._stats, self.clock, work, near = arrays
        self.code, self.shortlist = code, near.shape[1]
        self.clusters, self._per_cluster, self.width = self._vectors.shape
        self.rank = self._per_cluster - 1
        self.row, self.rest = work, work + self.width
        self._near_squares, self._near_clusters = near, near + self.shortlist

    def mean(self, c: Value) -> Pointer:
        return self._vectors + c * self._per_cluster * self.width

    def direction(self, c: Value, i: Value) -> Pointer:
        return self.mean(c) + (1 + i) * self.width

    def stats(self, c: Value) -> Pointer:
        return self._stats + c * (VARIANCES + self.rank)

    def idle(self, c: Value) -> Value:
        """The windows that have passed since the cluster's latest row."""
        return self.clock[layout.WINDOWS] - self.stats(c)[AGE]

    def spans(self) -> Iterator[Span]:
        return self.code.spans(self.width, _LANES)

    def sum(self, term: Callable[[Span], Value]) -> Value:
        """The sum of a term over a row, in float32, returned as a float64."""
        total = self.code.variable(self.code.zeros(F32, _LANES))
        for span in self.spans():
            total.value += term(span)
        return total.value.reduce().to(F64)

    def dot(self, a: Pointer, b: Pointer) -> Value:
        return self.sum(lambda span: a[span] * b[span])

    def square_from_mean(self, c: Value) -> Value:
        return self.sum(lambda span: (self.row[span] - self.mean(c)[span]) ** 2)

    def start_from_mean(self, c: Value) -> None:
        for span in self.spans():
            self.rest[span] = self.row[span] - self.mean(c)[span]

    def load_row(self, x: Pointer) -> None:
        for span in self.spans():
            self.row[span] = x[span] * self.gain[span]

    def measure(self, out: Pointer, wanted: Callable[[Value], Value]) -> None:
        """Measure the row against those few of the wanted clusters whose means are nearest."""
        code = self.code
        size, best, second = (code.number(FAR) for _ in range(3))
        for at in code.range(0, self._list_nearest(wanted)):
            c = self._near_clusters[at].to(I64)
            distance, residual = self._distance(c)
            size.value = distance.min(size.value)
            closer = residual < best.value
            out[layout.BEST] = closer.select(c, out[layout.BEST])
            second.value = closer.select(best.value, residual.min(second.value))
            best.value = residual.min(best.value)
        length = self.dot(self.row, self.row)
        out[layout.SIZE] = (size.value + TINY).log()
        out[layout.ANGLE] = ((best.value + TINY) / (length + TINY)).log()
        out[layout.MARGIN] = ((best.value + TINY) / (second.value + TINY)).log()

    def _list_nearest(self, wanted: Callable[[Value], Value]) -> Value:
        """An insertion sort of the living clusters, whose last entry may fall off the list."""
        code, squares, clusters = self.code, self._near_squares, self._near_clusters
        listed = code.number(0, I64)
        for c in code.range(0, (self.shortlist > 0).select(self.clusters, 0)):
            living = (self.stats(c)[PICKED] > 1) & (self.idle(c) <= LIFETIME)
            with code.when(living & wanted(c)):
                square, number = code.variable(self.square_from_mean(c)), code.variable(c.to(F64))
                inserted = code.variable(c < 0)
                for at in code.range(0, (listed.value + 1).min(self.shortlist)):
                    inserted.value |= (at == listed.value) | (square.value < squares[at])
                    with code.when(inserted.value):  # from there on, each entry moves down
                        squares[at], square.value = square.value, squares[at]
                        clusters[at], number.value = number.value, clusters[at]
                listed.value = (listed.value + 1).min(self.shortlist)
        return listed.value

    def _distance(self, c: Value) -> tuple[Value, Value]:
        """The squared Mahalanobis distance from a cluster, and the squared residual.

        With u = x - mean, projections p_i and the residual r that they leave, the distance is
        sum p_i^2 / variance_i + |r|^2 / (rest / (width - rank)).
        """
        code, stats = self.code, self.stats(c)
        floor = _FLOOR * stats[TOTAL] / self.width + TINY
        self.start_from_mean(c)
        distance = code.number()
        for i in code.range(0, self.rank):
            direction = self.direction(c, i)
            p = self.dot(self.rest, direction)
            for span in self.spans():
                self.rest[span] -= direction[span] * p
            distance.value += p / (stats[VARIANCES + i] + floor) * p
        residual, outside = self.dot(self.rest, self.rest), (self.width - self.rank).max(1)
        return distance.value + residual / (stats[REST] / outside + floor), residual


@traced
def measure(code: Emitter, x: Array, arrays: list[Array], out: Array) -> None:
    """Write each row's measures to ``out``."""
    sketch = Sketch(code, arrays)
    for row in code.range(0, x.shape[0]):
        sketch.load_row(x + row * sketch.width)
        sketch.measure(out + row * layout.MEASURES, lambda c: c >= 0)
