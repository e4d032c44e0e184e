"""Small networks for 28 x 28 images, in plain torch."""

import torch
from torch import Tensor, nn


class RowTransformer(nn.Module):
    """Reads an image as a sequence of its rows."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(28, width)
        self.positions = nn.Parameter(0.5 * torch.randn(28, width))
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.out = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.out(self.block(self.embed(images.view(-1, 28, 28)) + self.positions).mean(1))
