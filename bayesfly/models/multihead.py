"""One body under several task heads."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.models.training_state import StatefulModel


class MultiHead(StatefulModel):
    """A shared body and one head a task. Idle heads neither learn nor forget.

    ``task=`` in ``step``, ``fit`` and ``predict`` picks the head, and so does a scenario.

    Args:
        body: Any module.
        heads: Modules that read the body's output: a list, or a mapping from names.

    >>> import torch
    >>> model = MultiHead(nn.Linear(4, 8), [nn.Linear(8, 2), nn.Linear(8, 5)])
    >>> model(torch.ones(3, 4), task=1).shape
    torch.Size([3, 5])
    """

    def __init__(
        self, body: nn.Module, heads: Iterable[nn.Module] | Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        self.body = body
        self.heads: nn.ModuleDict | nn.ModuleList
        if isinstance(heads, Mapping | nn.ModuleDict):
            self.heads = nn.ModuleDict({str(name): head for name, head in heads.items()})
        else:
            self.heads = nn.ModuleList(heads)
        if not len(self.heads):
            raise ValueError("MultiHead needs at least one head")

    def head(self, task: int | str | None) -> nn.Module:
        """The head of a task, given by its position or its name."""
        heads = dict(self.heads._modules)
        if task is None:
            raise ValueError(f"a MultiHead model needs task=, one of {', '.join(heads)}")
        head = heads.get(str(task))
        if head is None and not isinstance(task, str):
            position = checks.count("task", task, minimum=0)
            head = list(heads.values())[position] if position < len(heads) else None
        if head is None:
            raise ValueError(f"there is no head for task {task!r}, only for {', '.join(heads)}")
        return head

    def forward(self, *inputs: Any, task: int | str | None = None, **named: Any) -> Tensor:
        return self.head(task)(self.body(*inputs, **named))
