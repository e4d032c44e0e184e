"""Set a model's noise, temperature, sets and OOD ranks from rows that it has not learned."""

from collections.abc import Sequence

import numpy as np

from bayesfly.common.inputs import Bundle
from bayesfly.inference.prepared.familiarity import rows_in_one_pass
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.inference.replay.base import are_class_labels
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.conformal import ConformalScores

_DRAWS = 16


def calibrate(
    prepared: PreparedModel, likelihood: Likelihood, held: Sequence[Rows], seed: int
) -> None:
    """The caller has the model's turn."""
    parts = _joined(held)
    found = [
        prepared.predict(rows.x, _DRAWS, seed, rows.task, likelihood, raw=True) for rows in parts
    ]
    tested = [(one, rows.y) for one, rows in zip(found, parts, strict=True)]
    sketch, head = prepared.record.sketch, prepared.structure.head
    if likelihood._estimates_errors and not prepared.structure.learns_itself:
        errors = likelihood._refit(tested)
        if sketch is not None:
            sketch.conformal = ConformalScores.of_held_out_errors(errors)
    one_width = len({rows.outputs for rows in parts}) == 1
    if sketch is None or not one_width or not all(are_class_labels(rows.y) for rows in parts):
        return
    y = np.concatenate([rows.y for rows in parts])
    probs = np.concatenate([one.probs for one in found], dtype=np.float32)
    if head is not None and head._observes:
        head.observe(probs, y)
    sketch.conformal = ConformalScores.of_held_out(probs, y)
    measures = []
    for rows in parts:
        for start in range(0, len(rows.y), size := rows_in_one_pass(rows.x)):
            read = prepared.reader.rows(prepared.features(rows.x[start : start + size]), rows.task)
            if read is None or read.shape[1] != sketch.width:
                return
            measures.append(sketch.measure(read, prepared.reader.gain))
    sketch.rank_against(np.concatenate(measures), y, probs)


def _joined(parts: Sequence[Rows]) -> Sequence[Rows]:
    """As one, unless their shapes differ."""
    arrays = [rows.x for rows in parts if not isinstance(rows.x, Bundle)]
    kinds = {(x.shape[1:], r.y.shape[1:], r.task) for x, r in zip(arrays, parts, strict=False)}
    if len(arrays) < len(parts) or len(kinds) > 1:
        return parts
    return [parts[0]._replace(x=np.concatenate(arrays), y=np.concatenate([r.y for r in parts]))]
