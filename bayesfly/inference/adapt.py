"""Fix a fly model's input scale through the frozen layers in front of it."""

from typing import Any, TypeVar

from torch import nn

from bayesfly.common.batch import BadRowError, Batch
from bayesfly.inference.prepared.model import prepare
from bayesfly.models.fly import FlyModel
from bayesfly.models.structure import unwrapped
from bayesfly.models.training_state import training_state

_Model = TypeVar("_Model", bound=nn.Module)


def adapt(model: _Model, x: Any) -> _Model:
    """`FlyModel.adapt` for a model such as ``nn.Sequential(encoder, FlyModel(...))``.

    The centre and scale are those of the encoder's features of ``x``. It returns the model.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(8, 4).requires_grad_(False), FlyModel(4, 2))
    >>> bool(adapt(model, torch.randn(100, 8))[1].expansion.centre.any())
    True
    """
    inner = unwrapped(model)
    flies = [module for module in inner.modules() if isinstance(module, FlyModel)]
    with training_state(inner).lock:
        prepared = prepare(inner)
        if len(flies) != 1 or prepared.structure.head is None:
            raise ValueError("adapt needs a FlyModel, alone or at the end of frozen layers")
        rows = prepared.validator.inputs(x, None)
        if not len(rows.x):
            raise ValueError("adapt needs some rows, and got none")
        try:
            features = prepared.features(
                Batch(prepared.validator.clean_inputs(rows.x, rows.columns))
            ).x
        except BadRowError as error:
            raise error.located(0) from None
        flies[0].adapt(x if prepared.encoder is None else features)
        prepared.training.columns = rows.columns
    return model
