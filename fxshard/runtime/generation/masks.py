"""Checks that a call's attention masks let its prompt go through in chunks. That depends on their values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxshard.core.graph import DEVICE, Arg, ancestors, leaf_of
from fxshard.core.sizes import Sizes, evaluate
from fxshard.passes.chunks import Chunked


def masks_allow_chunks(
    chunked: Chunked,
    inputs: Sequence[Any],
    constants: Mapping[str, Tensor],
    sizes: Sizes,
    device: torch.device,
) -> bool:
    """Return whether a call's masks hide every later key from every query. This waits for the device once.

    A query that sees no key at all, as in padding, gets an average of the chunk's values and not of the
    prompt's. That does no harm if no query sees its key, and if it is not the last.
    """
    if not chunked.masks:
        return True
    faults, is_blind, is_seen = [], [], []
    for node in chunked.masks:
        mask = _computed(node, inputs, constants, sizes, device)
        # Beside a key that is surely seen, the weight of one that is not even maybe seen underflows to zero.
        maybe_seen, surely_seen = (
            mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / divisor
            for divisor in (2, 4)
        )
        rows, length = len(mask) if mask.dim() == 4 else 1, mask.shape[-1]
        faults.append(maybe_seen.triu(1).any())
        is_blind.append(~surely_seen.any(-1).reshape(rows, -1, length).all(1))
        is_seen.append(maybe_seen.any(-2).reshape(rows, -1, length).any(1))
    faults += [blind[:, -1].any() for blind in is_blind]
    faults += [_any_in_both(blind, seen) for blind in is_blind for seen in is_seen]
    return not torch.stack(faults).any().item()


def _any_in_both(a: Tensor, b: Tensor) -> Tensor:
    """Return whether two tensors of flags by [row, position] share one. Either may have other rows."""
    return (a & b if len(a) == len(b) else a.any(0) & b.any(0)).any()


def _computed(
    result: Node, inputs: Sequence[Any], constants: Mapping[str, Tensor], sizes: Sizes, device: torch.device
) -> Tensor:
    """Return the value of a parameter-free node."""
    values: dict[Node, Any] = {}

    def real(arg: Arg) -> Arg:
        if isinstance(arg, list | tuple):
            return [real(item) for item in arg]
        if isinstance(arg, Node):
            return values[arg]
        return device if arg is DEVICE else evaluate(arg, sizes)

    for node in sorted(ancestors([result])):
        if callable(node.target):
            kwargs = {name: real(arg) for name, arg in node.kwargs.items()}
            values[node] = node.target(*real(node.args), **kwargs)
        else:
            source = inputs[leaf_of(node)] if node.op == "placeholder" else constants[node.target]
            values[node] = source.to(device)
    return values[result]
