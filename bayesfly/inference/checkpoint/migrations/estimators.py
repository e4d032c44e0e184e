"""Bring what an estimator stores beside its learner up to the present format."""

from typing import Any

import numpy as np
import torch

_PREFIX = "estimator/"
_OWN, _GIVEN, _LINEAR = 0, 1, 3  # kinds of scale
# The fields of a scale that came with format 3, and start at 0.
_NEW_FIELDS = (
    *("muted", "reach", "sampled", "size", "values", "repeats", "checksums", "low", "high"),
    *("stay", "ranges", "wanted", "sentinels", "suspect", "recurred", "variety"),
)

Arrays = dict[str, np.ndarray]


def upgrade(own: dict[str, Any], tensors: dict[str, torch.Tensor], version: int) -> None:
    own["parameters"].pop("compartments", None)
    if version >= 4:
        return
    names = [name for name in tensors if name.startswith(_PREFIX)]
    arrays = {name.removeprefix(_PREFIX): tensors.pop(name).numpy() for name in names}
    for step in (_from_1, _from_2, _from_3)[version - 1 :]:
        step(own, arrays)
    for name, array in arrays.items():
        # The sketch of the numbers was the estimator's, and is now the model's.
        tensors[("model/_" if name.startswith("sketch_") else _PREFIX) + name] = torch.tensor(array)


def _from_1(own: dict[str, Any], arrays: Arrays) -> None:
    """All columns were numbers, under a linear scale."""
    names, width = own["columns"], len(arrays["centre"])
    known = names or [str(position) for position in range(width)]
    own["input"] = {
        "source": "table" if names else "array",
        "first_names": known,
        "width": width,
        "coded": [],
        "named_by_text": own["feature_names"] is not None,
        "layout": [[name, "number", False] for name in known],
    }
    arrays["released"] = np.stack([arrays.pop("centre"), arrays.pop("gain")])
    arrays |= {"scales": np.zeros((width, 12)), "keys": np.zeros(0, np.int64)}
    rows = len(arrays["held_y"])
    if rows == own["counters"][1] < own["parameters"]["warm_up"]:
        arrays["held_cells"] = np.zeros((rows, 0), np.int32)
        arrays["held_amounts"] = np.zeros((rows, 0), np.float32)
        arrays["held_weights"] = np.ones(rows)
    else:
        del arrays["held_x"], arrays["held_y"]


def _from_2(own: dict[str, Any], arrays: Arrays) -> None:
    """The scales lose the values that they held. What they apply stays as it was."""
    own |= {"class": "FlyClassifier", "flat": True, "drifted": False} | own
    arrays |= {"buckets": np.zeros(()), "alarm": np.zeros(())} | arrays
    layout = own["input"]["layout"]
    own["input"]["layout"] = [[*c, "verbatim" if c[1] == "category" else ""] for c in layout]
    if own["parameters"].get("delay") == 0:  # it was the default
        own["parameters"]["delay"] = None
    arrays.setdefault("total_weight", np.array([float(own["counters"][1])]))
    if not len(arrays.get("cell_inputs", ())):
        arrays.pop("loudness", None)

    old = arrays.pop("scales")
    given, rows, _, previous, mean, variance, _, knee, centre, gain = old.T[:10]
    new = {"kind": np.where(given, _GIVEN, _OWN), "source": np.arange(len(old)), "knee": knee}
    new |= {"centre": np.where(gain > 0, centre, previous), "spread": _inverse(gain), "rows": rows}
    new |= {"mean": mean, "anchor": mean, "deviation": np.sqrt(variance), "grown": variance > 0}
    emphasis = arrays.pop("emphasis", np.ones(0))
    new["emphasis"] = np.r_[emphasis, np.ones(len(old) - len(emphasis))]
    centre, gain = arrays.pop("released", np.zeros((2, 0)))
    linear = slice(len(centre))
    new["kind"][linear], new["centre"][linear], new["spread"][linear] = (
        _LINEAR,
        centre,
        _inverse(gain),
    )
    arrays |= {f"scale_{field}": column.astype(np.float64) for field, column in new.items()}
    arrays |= {f"scale_{field}": np.zeros(()) for field in _NEW_FIELDS}

    # A single number stands for every output.
    targets: dict[str, Any] = {"centre": 0, "spread": 1, "constant": 0, "floor": 0, "largest": 0}
    if own["class"] == "FlyRegressor":  # whether a target was ever negative is not known
        centre, spread = arrays.get("target_centre", 0), arrays.get("target_spread", 1)
        largest = 3 * arrays.get("target_spread", np.zeros(1))[:, None]
        targets |= {"centre": centre, "spread": spread, "floor": -np.inf, "largest": largest}
    arrays |= {f"target_{name}": np.array(value, np.float64) for name, value in targets.items()}


def _from_3(own: dict[str, Any], arrays: Arrays) -> None:
    """The monitor starts empty, and no row is known to have been left out."""
    arrays |= dict.fromkeys(("keys_once", "strays", "monitor_counted_slots"), np.zeros(0, np.int64))
    shapes = {
        "windows": (0, 6),
        "counted_rows": 2,
        "counted_numbers": (2, 0, 49),
        "counted_units": (3, 0),
    }
    arrays |= {f"monitor_{name}": np.zeros(shape) for name, shape in shapes.items()}
    arrays["monitor_rows"] = np.array([own["counters"][1]])


def _inverse(gain: np.ndarray) -> np.ndarray:
    return np.divide(1, gain, out=np.zeros(len(gain)), where=gain > 0)
