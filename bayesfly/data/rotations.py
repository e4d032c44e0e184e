"""A scenario in which every task turns the same images by its own angle."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bayesfly.common import checks
from bayesfly.data.permutations import sample_count, transformed_split
from bayesfly.data.scenario import Scenario, Task, as_dataset

_IMAGES_AT_ONCE = 1024
_CHANNELS = (1, 3, 4)


def rotated(
    dataset: Any,
    tasks: int | Sequence[float] = 10,
    seed: int | None = None,
    *,
    samples_per_task: int | None = None,
    shuffle: bool = True,
) -> Scenario:
    """Each task turns the images anticlockwise about their centre, by its own angle.

    Pixels are interpolated bilinearly, and the edges fill the corners. Shape and type are kept.

    Args:
        dataset: A `Dataset` of images: with their channels first, last or absent, or flat squares.
        tasks: The angles in degrees, or the number of equal steps from 0 up to, but without, 180.
        seed: Fixes the order of the samples.
        samples_per_task: Train each task on only so many samples.
        shuffle: Whether each task has its own order of the samples.

    >>> from bayesfly.data import load
    >>> [task.name for task in rotated(load("mnist", sample=True), tasks=3)]
    ['0 degrees', '60 degrees', '120 degrees']
    """
    train, test = as_dataset(dataset)
    count, seed = sample_count(train, samples_per_task), checks.draw_seed(seed)
    _as_channels_first(train[0][:1])
    if isinstance(tasks, Sequence | np.ndarray):
        angles = [checks.real("each angle", angle) for angle in tasks]
    else:
        angles = [180 * index / tasks for index in range(checks.count("tasks", tasks))]
    built = []
    for index, angle in enumerate(angles):
        transform = partial(_rotate, degrees=angle)
        training = partial(transformed_split, train, transform, (seed, index, 1), count, shuffle)
        testing = partial(transformed_split, test, transform, None, len(test[1]), False)
        built.append(Task(training, testing, name=f"{angle:.4g} degrees", transform=transform))
    return Scenario(built)


def _rotate(x: Any, rows: np.ndarray | None = None, *, degrees: float) -> np.ndarray:
    out = np.array(checks.as_array(x)[slice(None) if rows is None else rows], order="C")
    if degrees % 360 == 0:
        return out
    images = _as_channels_first(out)
    height, width = images.shape[2:]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # Where each pixel of the result lies in the source, in units of half a side.
    source = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = functional.affine_grid(source, [1, 1, height, width], align_corners=False)
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        part = images[start : start + _IMAGES_AT_ONCE]
        pixels = torch.from_numpy(part.astype(np.float32))
        grids = grid.expand(len(part), -1, -1, -1)
        turned = functional.grid_sample(pixels, grids, padding_mode="border", align_corners=False)
        part[...] = turned.numpy() if out.dtype.kind == "f" else turned.round().numpy()
    return out


def _as_channels_first(x: np.ndarray) -> np.ndarray:
    """A view of the images as (n, channels, height, width)."""
    if x.ndim == 2 and (side := math.isqrt(x.shape[1])) ** 2 == x.shape[1]:
        return x.reshape(len(x), 1, side, side)
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4:
        last = x.shape[3] in _CHANNELS and x.shape[3] < x.shape[1]
        return np.moveaxis(x, 3, 1) if last else x
    raise ValueError(f"rotated needs images, and each sample has the shape {x.shape[1:]}")
