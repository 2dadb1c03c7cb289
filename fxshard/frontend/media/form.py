"""One way in which a model may take its images or sounds."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Amount:
    """How many images or sounds a batch has, and how large each is."""

    rows: int
    per_row: int
    size: int  # an image's side in pixels, or a sound's length in frames

    @property
    def total(self) -> int:
        return self.rows * self.per_row


# Makes the arguments that hold and describe so many images or sounds, with random values from a generator.
Form = Callable[[Amount, torch.Generator], dict[str, Tensor]]
