"""Fly codes of clean rows, by the fastest route that the expansion's device allows."""

import numpy as np
import torch

from bayesfly._inputs import Inputs
from bayesfly.inference import calling
from bayesfly.models.expansion import Code, FlyExpansion


def has_fused_encoder(expansion: FlyExpansion) -> bool:
    return expansion.gain.device.type == "cpu" and expansion.gain.dtype == torch.float32


def encode(expansion: FlyExpansion, x: Inputs, fused: bool = True) -> Code:
    assert isinstance(x, np.ndarray)
    if fused and has_fused_encoder(expansion):
        from bayesfly.inference.engines.fused.encoder import encoder_for

        return Code(*map(torch.from_numpy, encoder_for(expansion).encode(x)))
    gain = expansion.gain
    return Code(*expansion.encode(calling.to_device(x, gain.device, gain.dtype)))
