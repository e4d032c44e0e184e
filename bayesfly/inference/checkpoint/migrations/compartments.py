"""Merge the readouts of ``compartments=``, which formats 1 to 3 may hold, into a mean-field head.

The head mixed its readouts' probabilities, by shares that followed from their recent hits. All but
the first had a far wider prior. So each is put on the first one's scale before they are averaged::

    mu = sum(share * mu / width)        sigma^2 = sum(share * (sigma / width)^2)
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.state import section

_SHARPNESS = 0.3  # the log odds of a share that one hit was worth
_WIDTH = 32  # a later readout's prior deviation, over the first one's
_SECOND_READOUT = re.compile(r"((?:.+\.)?)readouts\.1\.(?:posterior\.weight\.mu|weight)")
_MU, _SIGMA = "posterior.weight.mu", "posterior.weight.sigma"


def merge(model: nn.Module | None, tensors: dict[str, Tensor], prefix: str) -> list[str]:
    """Merge the tensors of each such head under ``prefix``, and return those heads' paths.

    Readouts that the model itself has are a user's own, and stay.
    """
    found = filter(None, map(_SECOND_READOUT.fullmatch, section(prefix, tensors)))
    paths = [match[1] for match in found if f"{prefix}{match[1]}hits" in tensors]
    if paths and model is not None:
        modules = dict(model.named_modules())
        paths = [path for path in paths if f"{path}readouts" not in modules]
    for path in paths:
        _merge_head(tensors, prefix + path)
    if paths:
        checks.warn(
            "This model was stored with compartments=, which no longer exists. Its readouts were "
            "merged into one mean-field head, so its answers differ a little. head='adaptive' now "
            "mixes short and long memories."
        )
    return [path.rstrip(".") for path in paths]


def _merge_head(tensors: dict[str, Tensor], head: str) -> None:
    shares = (_SHARPNESS * tensors.pop(f"{head}hits").double()).softmax(0).tolist()
    readouts = [section(f"{head}readouts.{n}.", tensors) for n in range(len(shares))]
    first = readouts[0]
    name = _MU if _MU in first else "weight"  # the latter after `to_deterministic`
    means = [readout[name] for readout in readouts]
    # A rule that does not read sigma has left all means on one scale.
    means = [mu / _WIDTH if mu.norm() > 4 * means[0].norm() else mu for mu in means]
    first[name] = _weighted_mean(means, shares)
    if _SIGMA in first:
        variances = [(r[_SIGMA] / (1 if r is first else _WIDTH)).square() for r in readouts]
        first[_SIGMA] = _weighted_mean(variances, shares).sqrt()
    else:  # a plain layer does not correct its probabilities
        for correction in ("label_counts", "correction_losses"):
            tensors.pop(head + correction, None)
    _keep_first_readout(tensors, head)
    tensors.update({head + key: tensor for key, tensor in first.items()})


def _weighted_mean(parts: list[Tensor], shares: list[float]) -> Tensor:
    return torch.stack([share * part for share, part in zip(shares, parts, strict=True)]).sum(0)


def describe_as_merged(contents: dict[str, Any], tensors: dict[str, Tensor], path: str) -> None:
    """The head at ``path`` takes its first readout's class, prior, flags and state of the rule."""
    head = f"{path}.".lstrip(".")
    if (spec := contents["architecture"]) is not None:
        for name in filter(None, path.split(".")):
            spec = spec["children"][name]
        if "children" in spec:  # format 1 did not describe the readouts
            first = spec["children"]["readouts"]["children"]["0"]
            spec.clear()
            spec |= first
    if "compartments" in contents["configuration"].get(path, ()):
        del contents["configuration"][path]
    _keep_first_readout(contents["configuration"], head)
    for flag in ("frozen", "evaluating"):
        names = dict.fromkeys(contents[flag])
        _keep_first_readout(names, head)
        contents[flag] = list(names)
    for slot in {name.split("/")[0] for name in section("rule/", tensors)}:
        _keep_first_readout(tensors, f"rule/{slot}/{head}")


def _keep_first_readout(entries: dict[str, Any], head: str) -> None:
    """Give the first readout's entries the head's own names, and drop those of the others."""
    for key in [key for key in entries if f"{key}.".startswith(f"{head}readouts.")]:
        value, first = entries.pop(key), f"{head}readouts.0."
        if f"{key}.".startswith(first):
            entries[(head + key[len(first) :]).rstrip(".")] = value
