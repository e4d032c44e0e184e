"""How a checkpoint holds a pipeline, beside its learner."""

import numpy as np

from bayesfly.common import records
from bayesfly.models.categories import CategoryInputs
from bayesfly.tables.encoding import scale
from bayesfly.tables.encoding.vocabulary import Vocabulary
from bayesfly.tables.pipeline import Pipeline
from bayesfly.tables.warm_up import Held, WarmUp

Arrays = dict[str, np.ndarray]


def arrays_of(pipeline: Pipeline) -> Arrays:
    encoder = pipeline.encoder
    found = {"keys": encoder.vocabulary.keys, "total_weight": np.array([pipeline.total_weight])}
    found |= {f"scale_{field}": encoder.scales[field] for field in scale.SCALE.names or ()}
    found |= {f"target_{name}": array for name, array in vars(encoder.targets).items()}
    if (inputs := pipeline.model.expansion.category_inputs) is not None:
        found |= {"number_inputs": inputs.numbers, "cell_inputs": inputs.units}
        found["loudness"] = np.array([inputs.loudness])
    if pipeline.warm_up is not None:
        held = pipeline.warm_up.rows(encoder.columns.layout.numbers)
        found |= {f"held_{name}": part for name, part in held._asdict().items()}
    if (watch := pipeline.watch) is not None:
        found |= {"buckets": watch.buckets, "alarm": records.as_numbers(watch.alarm)}
    return found


def restore(pipeline: Pipeline, arrays: Arrays) -> None:
    """Into a fresh pipeline. What a migrated file lacks stays as it is there."""
    encoder, model = pipeline.encoder, pipeline.model
    encoder.scales = np.zeros(len(arrays["scale_kind"]), scale.SCALE)
    for field in scale.SCALE.names or ():
        encoder.scales[field] = arrays.get(f"scale_{field}", 0)
    encoder.vocabulary = Vocabulary(encoder.vocabulary.limit, arrays["keys"].tolist())
    pipeline.total_weight = arrays["total_weight"].item()
    for name, array in vars(encoder.targets).items():
        array[:] = arrays.get(f"target_{name}", array)
    if "loudness" in arrays:
        parts = arrays["number_inputs"], arrays["cell_inputs"], arrays["loudness"].item()
        model.expansion.category_inputs = CategoryInputs(*parts)
    pipeline.warm_up = None
    if "held_x" in arrays:
        pipeline.warm_up = WarmUp(Held(*(arrays[f"held_{name}"] for name in Held._fields)))
    if (watch := pipeline.watch) is not None and "buckets" in arrays:
        watch.buckets[:], records.as_numbers(watch.alarm)[:] = arrays["buckets"], arrays["alarm"]

    # The kernels index by these without a check.
    sources, sizes = encoder.scales["source"], encoder.scales["size"]
    known = (sources >= 0) & (sources < encoder.columns.layout.numbers)
    if not (known & (sizes >= 0) & (sizes < encoder.scales["values"].shape[1])).all():
        raise ValueError("the scales do not fit the columns")
    numbers, categories = model.room()
    if numbers != encoder.width or categories < encoder.vocabulary.room:
        raise ValueError("the columns do not fit the model")
