"""Runs parts of a model for the shapes of their results, without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fxshard.core import torch_private
from fxshard.frontend.trace.prepare_model import copy_without_tensors


@contextmanager
def with_fake_weights(meta_model: nn.Module) -> Iterator[nn.Module]:
    """Give a throwaway copy of a model whose weights are fake tensors on the CPU.

    Only ops that meet a fake tensor are faked. So grids and masks keep their values, and the model can read
    them, while all that follows from a weight costs neither time nor memory.
    """
    model = copy_without_tensors(meta_model).eval()
    mode = torch_private.FakeTensorMode(allow_non_fake_inputs=True)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            with mode:
                fake = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
            torch_private.set_parameter(module, name, fake)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch_private.quiet_fake_tensors():
        yield model
