"""Tensors that stay where they are until a slice of them is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxshard.core.ranges import Ranges


@dataclass(frozen=True)
class Block:
    """A box within a lazy tensor, and the way to its data."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    view: Callable[[], torch.Tensor]  # usually of a mapped file, which costs no memory of our own
    origin: object = None  # the quantised data that `view` decodes, if it does


@dataclass(frozen=True)
class LazyTensor:
    """A tensor made of blocks. `torch.stack` and `torch.cat` only rearrange them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: tuple[Block, ...]  # none when only a header was read

    @classmethod
    def __torch_function__(
        cls,
        func: object,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> "LazyTensor":
        if func is torch.cat:
            return _cat(*args, **(kwargs or {}))
        if func is torch.stack:
            return _stack(*args, **(kwargs or {}))
        return NotImplemented


def deferred(
    shape: Sequence[int], dtype: torch.dtype, view: Callable[[], torch.Tensor], origin: object = None
) -> LazyTensor:
    """Return a tensor of one block, whose data `view` gives when it is read."""
    return LazyTensor(tuple(shape), dtype, (Block((0,) * len(shape), tuple(shape), view, origin),))


def from_tensor(tensor: torch.Tensor) -> LazyTensor:
    return deferred(tensor.shape, tensor.dtype, tensor.detach)


def materialise(tensor: LazyTensor) -> torch.Tensor:
    """Return the full tensor, without a copy where it is one block."""
    return tensor.blocks[0].view() if len(tensor.blocks) == 1 else read(tensor, None, (), tensor.dtype)


def read(tensor: LazyTensor, dim: int | None, ranges: Ranges, dtype: torch.dtype) -> torch.Tensor:
    """Return those ranges of `dim` side by side, or the full tensor if `dim` is None.

    Copying converts the dtype, so nothing but the result is allocated.
    """
    shape = list(tensor.shape)
    if dim is not None:
        check_ranges(tensor.shape, dim, ranges)
        shape[dim] = sum(stop - start for start, stop in ranges)
    return read_into(torch.empty(shape, dtype=dtype, device="cpu"), tensor, dim, ranges)


def read_into(result: torch.Tensor, tensor: LazyTensor, dim: int | None, ranges: Ranges) -> torch.Tensor:
    """Fill `result` with what `read` would return, and return it."""
    for block in tensor.blocks:
        box = [slice(start, start + size) for start, size in zip(block.offset, block.shape)]
        if dim is None:
            result[tuple(box)].copy_(block.view())
            continue
        overlaps = _overlaps(ranges, block.offset[dim], block.shape[dim])
        if overlaps:
            data = block.view()
            for start_in_block, start_in_result, length in overlaps:
                box[dim] = slice(start_in_result, start_in_result + length)
                result[tuple(box)].copy_(data.narrow(dim, start_in_block, length))
    return result


def check_ranges(shape: Sequence[int], dim: int, ranges: Ranges) -> None:
    if not all(0 <= start <= stop <= shape[dim] for start, stop in ranges):
        raise IndexError(f"ranges {ranges} lie outside dimension {dim} of {shape}")


def narrow(tensor: LazyTensor, dim: int, start: int, length: int) -> LazyTensor:
    """Return one range of a dim, which is still unread."""

    def along_dim(sizes: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (*sizes[:dim], size, *sizes[dim + 1 :])

    def part(block: Block, start_in_block: int, position: int, size: int) -> Block:
        offset, shape = along_dim(block.offset, position), along_dim(block.shape, size)
        return Block(offset, shape, lambda: block.view().narrow(dim, start_in_block, size))

    blocks = tuple(
        part(block, *overlap)
        for block in tensor.blocks
        for overlap in _overlaps(((start, start + length),), block.offset[dim], block.shape[dim])
    )
    return LazyTensor(along_dim(tensor.shape, length), tensor.dtype, blocks)


def _overlaps(ranges: Ranges, offset: int, size: int) -> list[tuple[int, int, int]]:
    """Return (start in the block, start in the result, length) for each range that meets a block."""
    overlaps, position = [], 0
    for start, stop in ranges:
        shared_start, shared_stop = max(start, offset), min(stop, offset + size)
        if shared_start < shared_stop:
            overlaps.append(
                (shared_start - offset, position + shared_start - start, shared_stop - shared_start)
            )
        position += stop - start
    return overlaps


def _cat(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    shape = torch.cat([torch.empty(tensor.shape, device="meta") for tensor in tensors], dim).shape
    blocks, position = [], 0
    for tensor in tensors:
        for block in tensor.blocks:
            offset = list(block.offset)
            offset[dim] += position
            blocks.append(replace(block, offset=tuple(offset)))
        position += tensor.shape[dim]
    return LazyTensor(tuple(shape), tensors[0].dtype, tuple(blocks))


def _stack(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    dim %= len(tensors[0].shape) + 1

    def insert(sizes: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (*sizes[:dim], size, *sizes[dim:])

    def unsqueeze(block: Block) -> Block:
        offset, shape = insert(block.offset, 0), insert(block.shape, 1)
        return Block(offset, shape, lambda: block.view().unsqueeze(dim), block.origin)

    return _cat(
        [
            LazyTensor(insert(tensor.shape, 1), tensor.dtype, tuple(map(unsqueeze, tensor.blocks)))
            for tensor in tensors
        ],
        dim,
    )
