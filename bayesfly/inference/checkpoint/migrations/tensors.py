"""Give older tensors what came later. A ``state_dict`` has no version: keys and shapes tell."""

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common.state import LOAD_HOOKS
from bayesfly.inference.checkpoint.migrations import compartments
from bayesfly.kernels.adaptive import storage
from bayesfly.kernels.adaptive.state import STACK_PRIOR

_CLUSTERS = ("vectors", "stats", "clock", "history")
_ADAPTIVE_HEAD = ("past", "stacks", "trust", "covariances")
_RECORD_WIDTHS = {"past": (33, 38), "stacks": (302, 559)}  # in format 2, and in format 3
_SCORES, _NETWORK, _PARAMETERS = 15, 7, 31  # up to format 3; and where the network's score goes
_FIRST_TARGETS = slice(3, 23)  # in a row of "past", which begins with the weight of all rows


def complete(tensors: dict[str, Tensor]) -> None:
    """Entries are added or replaced. No tensor is written to, since it may be the user's."""
    for prefix in _prefixes(tensors, _ADAPTIVE_HEAD):
        _complete_adaptive_head(tensors, prefix)
        if tensors[f"{prefix}trust"].shape[-1] == _PARAMETERS:
            _add_network(tensors, prefix)
    for prefix in _prefixes(tensors, _CLUSTERS):
        if prefix == "replay/memory/" and f"{prefix}shape" in tensors:  # of Gaussian replay
            tensors.setdefault(f"{prefix}drift", torch.zeros(len(tensors[f"{prefix}stats"]), 0))
        elif prefix.endswith(("_sketch_", "sketch/")) and f"{prefix}kind" in tensors:
            _complete_sketch(tensors, prefix)


def _prefixes(tensors: dict[str, Tensor], names: tuple[str, ...]) -> list[str]:
    """Those under which all of these names stand."""
    found = [key.removesuffix(names[0]) for key in tensors if key.endswith(names[0])]
    return [prefix for prefix in found if all(prefix + name in tensors for name in names)]


def _complete_adaptive_head(tensors: dict[str, Tensor], prefix: str) -> None:
    """Its records gained fields, and the first targets are erased once they have set the scale."""
    for name, (old, new) in _RECORD_WIDTHS.items():
        if tensors[prefix + name].shape[-1] == old:
            tensors[prefix + name] = rows = nn.functional.pad(
                tensors[prefix + name], (0, new - old)
            )
            if name == "past":
                first = rows[..., _FIRST_TARGETS]
                first[rows[..., 0] >= first.shape[-1]] = 0


def _add_network(tensors: dict[str, Tensor], prefix: str) -> None:
    """An untrained one, with no weight in the stack, so that the head answers as it did."""
    copies, categories, outputs, _ = tensors[f"{prefix}own"].shape
    net = storage.fresh_network(
        copies, len(tensors[f"{prefix}projection"]) - 1, categories, outputs
    )
    net.residuals[..., 2] = 1  # whether a target was ever negative is not known
    tensors |= {f"{prefix}network_{k}": torch.from_numpy(v) for k, v in net._asdict().items()}
    params, stacks = (tensors[prefix + name].numpy(force=True) for name in ("trust", "stacks"))
    ends = np.cumsum([_SCORES**2, 1 + _NETWORK]), [-((_SCORES + 1) ** 2)]
    covariance, before, after, errors = np.split(stacks, np.concatenate(ends), axis=1)
    covariance = covariance.reshape(-1, _SCORES, _SCORES)
    covariance = np.insert(np.insert(covariance, _NETWORK, 0, axis=1), _NETWORK, 0, axis=2)
    covariance[:, _NETWORK, _NETWORK] = STACK_PRIOR
    # Its errors so far are those of the running mean, which stand last.
    order = np.insert(np.arange(_SCORES + 1), _NETWORK, _SCORES)
    errors = errors.reshape(-1, _SCORES + 1, _SCORES + 1)[:, order][:, :, order]
    parts = covariance, before, np.ones(len(stacks)), after, errors
    tensors[f"{prefix}stacks"] = torch.tensor(
        np.hstack([p.reshape(len(stacks), -1) for p in parts])
    )
    tensors[f"{prefix}trust"] = torch.tensor(np.insert(params, _NETWORK, 0, axis=-1))


def _complete_sketch(tensors: dict[str, Tensor], prefix: str) -> None:
    """A class had a fixed number of clusters, with no drift and no conformal scores."""
    kind, vectors = tensors[f"{prefix}kind"], tensors[f"{prefix}vectors"]
    if len(kind) == 3:
        width, labelled, of_features = kind.tolist()
        per_class = 8 if not labelled else 1 if of_features else 3 if width >= 64 else 4
        tensors[f"{prefix}kind"] = kind = torch.cat([kind, kind.new_tensor([per_class])])
    classes = len(vectors) // max(int(kind[3]), 1)
    tensors.setdefault(f"{prefix}drift", torch.zeros(classes, vectors.shape[-1]))
    tensors.setdefault(f"{prefix}conformal", torch.tensor([0.0, 1.0, 0.0]))


def _before_loading(module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
    compartments.merge(module, state, prefix)
    complete(state)


LOAD_HOOKS.append(_before_loading)
