"""Take rows back from a pipeline whose head keeps sums."""

import math

import numpy as np

from bayesfly.common.batch import BadInputError, Batch
from bayesfly.models import codes
from bayesfly.models.heads.base import CodeBlock
from bayesfly.tables.columns.layout import ParsedRows
from bayesfly.tables.pipeline import Pipeline, checksums


def check(pipeline: Pipeline) -> None:
    if not pipeline.head._forgets:
        raise ValueError(
            "this head cannot forget, since each row has changed how it learned the later ones. "
            "head='full' can"
        )
    if not math.isinf(pipeline.learner.rule.window):
        raise ValueError(
            "under a finite N the head does not know how much of a row is left, so it cannot forget"
        )


def forget(pipeline: Pipeline, events: ParsedRows, y: np.ndarray, weights: np.ndarray) -> None:
    """A refusal changes nothing."""
    encoder = pipeline.encoder
    if len(y) >= pipeline.seen:
        raise BadInputError(
            f"{len(y):,} rows cannot be forgotten of the {pipeline.seen:,} that were learned: at "
            "least one must stay. To start afresh, call fit"
        )
    batch = encoder.encode(events)._replace(y=y, weight=weights)
    if pipeline.warm_up is not None:
        pipeline.warm_up.drop(batch._replace(x=events.numbers), encoder.columns.layout)
        encoder.rows -= len(y)
        pipeline.relearn()
    else:
        strays, learned = list(pipeline.strays), np.ones(len(y), bool)
        for row, checksum in enumerate(checksums(batch) if strays else ()):
            if checksum in strays:
                strays.remove(checksum)
                learned[row] = False
        _subtract(pipeline, batch.rows(learned))
        pipeline.share_target_scale(always=True)
        pipeline.strays, encoder.rows = strays, encoder.rows - len(y)
    pipeline.total_weight -= float(weights.sum())


def _subtract(pipeline: Pipeline, batch: Batch) -> None:
    if len(batch.y):
        model = pipeline.learner._bind().model
        model.training.settle()
        y = pipeline.encoder.targets.standardised(batch.y) if batch.y.ndim > 1 else batch.y
        cells, values = codes.encode(pipeline.expansion, model.with_categories(batch).x)
        pipeline.head._forget(CodeBlock(cells, values, weights=batch.weight), y)
