"""Tensors that stay where they are until a slice of them is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxshard.core.plan import Ranges


@dataclass(frozen=True)
class Block:
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    view: Callable[[], torch.Tensor]  # usually of a mapped file, which costs no memory of our own


@dataclass(frozen=True)
class Lazy:
    """A tensor made of blocks. `torch.stack` and `torch.cat` only rearrange them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: tuple[Block, ...]  # none when only a header was read

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        join: Any = {torch.cat: _cat, torch.stack: _stack}.get(func)
        return join(*args, **(kwargs or {})) if join else NotImplemented


def deferred(shape: Sequence[int], dtype: torch.dtype, view: Callable[[], torch.Tensor]) -> Lazy:
    return Lazy(tuple(shape), dtype, (Block((0,) * len(shape), tuple(shape), view),))


def held(tensor: torch.Tensor) -> Lazy:
    return deferred(tensor.shape, tensor.dtype, tensor.detach)


def whole(tensor: Lazy) -> torch.Tensor:
    """All of it, not copied where it is one block."""
    return tensor.blocks[0].view() if len(tensor.blocks) == 1 else read(tensor, None, (), tensor.dtype)


def read(tensor: Lazy, dim: int | None, ranges: Ranges, dtype: torch.dtype) -> torch.Tensor:
    """Those ranges of `dim` side by side. Copying converts the dtype, so nothing else is allocated."""
    shape = list(tensor.shape)
    if dim is not None:
        if not all(0 <= start <= stop <= shape[dim] for start, stop in ranges):
            raise IndexError(f"ranges {ranges} lie outside dimension {dim} of {tensor.shape}")
        shape[dim] = sum(stop - start for start, stop in ranges)
    result = torch.empty(shape, dtype=dtype, device="cpu")
    for block in tensor.blocks:
        place = [slice(start, start + size) for start, size in zip(block.offset, block.shape)]
        if dim is None:
            result[tuple(place)].copy_(block.view())
            continue
        overlaps = _overlaps(ranges, block.offset[dim], block.shape[dim])
        if overlaps:
            data = block.view()
            for inside, position, length in overlaps:
                place[dim] = slice(position, position + length)
                result[tuple(place)].copy_(data.narrow(dim, inside, length))
    return result


def _overlaps(ranges: Ranges, offset: int, size: int) -> list[tuple[int, int, int]]:
    """(start in the block, start in the result, length) for each range that meets a block."""
    found, position = [], 0
    for start, stop in ranges:
        low, high = max(start, offset), min(stop, offset + size)
        if low < high:
            found.append((low - offset, position + low - start, high - low))
        position += stop - start
    return found


def _cat(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    shape = torch.cat([torch.empty(tensor.shape, device="meta") for tensor in tensors], dim).shape
    blocks, position = [], 0
    for tensor in tensors:
        for block in tensor.blocks:
            offset = list(block.offset)
            offset[dim] += position
            blocks.append(Block(tuple(offset), block.shape, block.view))
        position += tensor.shape[dim]
    return Lazy(tuple(shape), tensors[0].dtype, tuple(blocks))


def _stack(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    dim %= len(tensors[0].shape) + 1

    def insert(sizes: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (*sizes[:dim], size, *sizes[dim:])

    def unsqueeze(block: Block) -> Block:
        return Block(insert(block.offset, 0), insert(block.shape, 1), lambda: block.view().unsqueeze(dim))

    return _cat([Lazy(insert(t.shape, 1), t.dtype, tuple(map(unsqueeze, t.blocks))) for t in tensors], dim)
