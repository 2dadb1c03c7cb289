"""The one kind of tensor that can be loaded, traced and split."""

import torch

from fxshard.core.errors import FxshardError


def check_dense(tensor: torch.Tensor, name: str) -> None:
    """Refuse a tensor that is sparse, nested or quantised."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise FxshardError(f"{name or 'An input'} is sparse, nested or quantised. Make it a dense tensor.")
