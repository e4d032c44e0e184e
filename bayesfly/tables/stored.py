"""How a checkpoint holds a stream, beside its learner."""

from typing import Any

import numpy as np
import torch

from bayesfly.common.batch import Batch, Categories
from bayesfly.common.lock import ModelLock
from bayesfly.inference.checkpoint import architecture, snapshot
from bayesfly.inference.training.state import LearnerState
from bayesfly.kernels import records
from bayesfly.kernels.tables import scale
from bayesfly.models.categories import CategoryInputs
from bayesfly.tables import labels as class_labels
from bayesfly.tables.columns.reader import Columns
from bayesfly.tables.encoding.vocabulary import Vocabulary
from bayesfly.tables.learner import TableLearner
from bayesfly.tables.pipeline import Config, Pipeline
from bayesfly.tables.stream import Parameters, Stream
from bayesfly.tables.warm_up import WarmUp

Arrays = dict[str, np.ndarray]


def take(
    stream: Stream, extra: Any, kind: str, present: Parameters
) -> tuple[Any, dict[str, torch.Tensor]]:
    pipeline = stream.pipeline
    pipeline.share_target_scale()
    pipeline.learner._training.settle()
    pipeline.learner._bind()  # the rule's state follows a model that has grown
    contents, tensors = snapshot.take(pipeline.model, pipeline.learner._state, extra)
    stream.change(present)
    parameters: dict[str, Any] = dict(stream.parameters)
    parameters["categorical"] = sorted(stream.columns.coded) or None
    if not isinstance(parameters["random_state"], int | np.integer | None):
        parameters["random_state"] = pipeline.config.seed
    parameters["head"] = architecture.head_argument(parameters["head"], pipeline.learner.model)
    own = {
        "parameters": parameters,
        "class": kind,
        "input": stream.columns.describe(),
        "labels": [class_labels.to_json(label) for label in stream.numbers],
        "counters": [pipeline.config.seed, pipeline.seen, stream.announced, stream.hits],
        "flat": stream.flat,
        "drifted": stream.drifted,
    }
    for name, array in _arrays_of(pipeline).items():
        tensors[f"estimator/{name}"] = torch.from_numpy(np.ascontiguousarray(array))
    return contents | {"kind": "estimator", "estimator": snapshot.plain(own)}, tensors


def restore(
    model: torch.nn.Module,
    state: LearnerState,
    own: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    parameters: Parameters,
    regression: bool,
    lock: ModelLock,
) -> Stream:
    mine = (name for name in tensors if name.startswith("estimator/"))
    arrays = {name.removeprefix("estimator/"): tensors[name].numpy() for name in mine}
    seed, seen, announced, hits = own["counters"]
    config, columns = Config.of(parameters, regression, seed), Columns.restore(own["input"])
    pipeline = Pipeline(config, columns, TableLearner._from_state(model, state), lock)
    pipeline.encoder.rows = seen
    _restore_arrays(pipeline, arrays)
    new = Stream(pipeline, parameters)
    new.numbers = {class_labels.from_json(label): n for n, label in enumerate(own["labels"])}
    new.announced, new.hits = announced, hits
    new.flat, new.drifted = own["flat"], own["drifted"]
    return new


def _arrays_of(pipeline: Pipeline) -> Arrays:
    encoder = pipeline.encoder
    found = {"keys": encoder.vocabulary.keys, "total_weight": np.array([pipeline.total_weight])}
    found |= {f"scale_{field}": encoder.scales[field] for field in scale.SCALE.names or ()}
    found |= {f"target_{name}": array for name, array in vars(encoder.targets).items()}
    if (inputs := pipeline.model.expansion._category_inputs) is not None:
        found |= {"number_inputs": inputs.numbers, "cell_inputs": inputs.units}
        found["loudness"] = np.array([inputs.loudness])
    if pipeline.warm_up is not None:
        held = pipeline.warm_up.rows(encoder.columns.layout)
        assert held.categories is not None and held.weight is not None
        found |= {"held_x": held.x, "held_y": held.y, "held_weights": held.weight}
        found |= {"held_cells": held.categories.units, "held_amounts": held.categories.amounts}
    if (drift := pipeline.drift) is not None:
        found |= {"buckets": drift.buckets, "alarm": records.as_numbers(drift.alarm)}
    return found


def _restore_arrays(pipeline: Pipeline, arrays: Arrays) -> None:
    """Into a fresh pipeline."""
    encoder, model = pipeline.encoder, pipeline.model
    encoder.scales = np.zeros(len(arrays["scale_kind"]), scale.SCALE)
    for field in scale.SCALE.names or ():
        encoder.scales[field] = arrays[f"scale_{field}"]
    encoder.vocabulary = Vocabulary(encoder.vocabulary.limit, arrays["keys"].tolist())
    pipeline.total_weight = arrays["total_weight"].item()
    for name, array in vars(encoder.targets).items():
        array[:] = arrays[f"target_{name}"]
    if "loudness" in arrays:
        parts = arrays["number_inputs"], arrays["cell_inputs"], arrays["loudness"].item()
        model.expansion._category_inputs = CategoryInputs(*parts)
    pipeline.warm_up = None
    if "held_x" in arrays:
        held = Categories(arrays["held_cells"], arrays["held_amounts"], 0)
        pipeline.warm_up = WarmUp(
            Batch(arrays["held_x"], arrays["held_y"], arrays["held_weights"], held)
        )
    if (drift := pipeline.drift) is not None:
        drift.buckets[:], records.as_numbers(drift.alarm)[:] = arrays["buckets"], arrays["alarm"]

    # The kernels index by these without a check.
    sources, sizes = encoder.scales["source"], encoder.scales["size"]
    known = (sources >= 0) & (sources < encoder.columns.layout.numbers)
    if not (known & (sizes >= 0) & (sizes < encoder.scales["values"].shape[1])).all():
        raise ValueError("the scales do not fit the columns")
    numbers, categories = model._room()
    if numbers != encoder.width or categories < encoder.vocabulary.room:
        raise ValueError("the columns do not fit the model")
