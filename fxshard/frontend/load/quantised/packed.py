"""Codes and scales where a checkpoint has them, and the shards that are cut from them without decoding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from fxshard.core import encoding as layout
from fxshard.core.encoding import Encoding, Shape
from fxshard.core.ops.decoding import block_numbers, decode, nested_scales, split_sections
from fxshard.core.ranges import Ranges
from fxshard.frontend.load import lazy_tensor
from fxshard.frontend.load.lazy_tensor import Block, LazyTensor

CPU = torch.device("cpu")
View = Callable[[], Tensor]  # gives a tensor when it is needed, usually from a mapped file


@dataclass(frozen=True)
class Packed:
    """One quantised tensor of a checkpoint. Several may make up a weight, as experts do."""

    encoding: Encoding
    shape: Shape  # of the floats that it stands for
    codes: View  # bytes: flat for strips, and of that shape for tiles
    scales: View  # float32 or bytes, as the encoding says: flat for strips, and a grid for tiles
    nested: View | None = None  # that section of a shard, in float32

    def float_scales(self) -> Tensor:
        """Return the scales of strips, with any nesting undone."""
        if self.nested is None:
            return self.scales()
        held = layout.strips(self.encoding, self.shape, None, ())
        return nested_scales(self.scales().cpu(), self.nested().cpu().view(torch.uint8), held)


def as_lazy(packed: Packed) -> LazyTensor:
    """Return the floats that a quantised tensor stands for. Joining keeps the way back to the codes."""

    def decoded() -> Tensor:
        data = read_packed(tensor, packed.encoding, None, ())
        return decode(data, packed.encoding, packed.shape, None, (), torch.float32)

    tensor = lazy_tensor.deferred(packed.shape, torch.float32, decoded, packed)
    return tensor


def shard_of(data: Tensor, encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges) -> Tensor:
    """Return a shard's bytes, given those of the whole weight."""
    nested, scales, codes = split_sections(data, layout.sections(encoding, shape, None, ()))
    scales = scales.view(_scale_dtype(encoding))
    if not encoding.has_strips:
        scales, codes = scales.view(grid_of(shape, encoding.block)), codes.view(shape)
    in_floats = partial(nested.view, torch.float32) if len(nested) else None
    packed = Packed(encoding, shape, codes.detach, scales.detach, in_floats)
    return read_packed(as_lazy(packed), encoding, dim, ranges)


def is_packed(tensor: LazyTensor) -> bool:
    """Return whether any part of a tensor is read from codes and scales."""
    return any(block.origin is not None for block in tensor.blocks)


def joint_encoding(tensor: LazyTensor) -> Encoding | None:
    """Return the encoding that holds all of a tensor's codes as they are, if there is one."""
    parts = _parts(tensor)
    if not parts or len(parts) < len(tensor.blocks):
        return None
    if any(block.shape[-len(packed.shape) :] != packed.shape for block, packed in parts):
        return None
    first = parts[0][1].encoding
    if not first.has_strips:
        alike = all(replace(packed.encoding, block=first.block) == first for _, packed in parts)
        return replace(first, block=_common_tile(tensor)) if alike else None
    if any(packed.encoding != first for _, packed in parts):
        return None
    if any(run_start(block, tensor.shape, first) is None for block, _ in parts):
        return None
    # Each part nests its scales in its own way.
    return replace(first, scales="float32") if first.scales == "nested" and len(parts) > 1 else first


def read_packed(tensor: LazyTensor, encoding: Encoding, dim: int | None, ranges: Ranges) -> Tensor:
    """Return the bytes of a shard of a tensor, which has that joint encoding."""
    data, (nested, scales, codes) = empty_shard(encoding, tensor.shape, dim, ranges)
    if not len(data):
        return data
    scales = scales.view(_scale_dtype(encoding))
    if not encoding.has_strips:
        tiles = () if dim is None else layout.touched(ranges, encoding.block[dim])
        scales.copy_(lazy_tensor.read(_tile_scales(tensor, encoding), dim, tiles, scales.dtype).flatten())
        blocks = tuple(replace(block, view=_shaped(x.codes, block.shape)) for block, x in _parts(tensor))
        local = layout.shard_shape(tensor.shape, dim, ranges)
        lazy_tensor.read_into(codes.view(local), LazyTensor(tensor.shape, torch.uint8, blocks), dim, ranges)
        return data
    codes = codes.view(len(scales), -1)
    for block, chunks in held_blocks(tensor, encoding, dim, ranges):
        packed = block.origin
        assert isinstance(packed, Packed)
        part_codes, part_scales = packed.codes(), packed.scales() if len(nested) else packed.float_scales()
        for place, numbers in chunks:
            codes[place] = take_blocks(part_codes, numbers, codes.shape[1])
            scales[place] = take_blocks(part_scales, numbers, 1).flatten()
        if len(nested) and packed.nested:
            nested.view(torch.float32).copy_(packed.nested())
    return data


def empty_shard(
    encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges
) -> tuple[Tensor, list[Tensor]]:
    """Return a shard of zeros, and views of its sections."""
    if dim is not None:
        lazy_tensor.check_ranges(shape, dim, ranges)
    sections = layout.sections(encoding, shape, dim, ranges)
    data = torch.zeros(sections.total_bytes, dtype=torch.uint8, device=CPU)
    return data, split_sections(data, sections)


def run_start(block: Block, shape: Shape, encoding: Encoding) -> int | None:
    """Return the number of the strip at which a box starts, if it is one run of a weight that starts so."""
    sizes, offset, whole = (layout.stored_order(encoding, x) for x in (block.shape, block.offset, shape))
    leading = next((dim for dim, size in enumerate(sizes) if size > 1), len(sizes))
    start = sum(index * prod(whole[dim + 1 :]) for dim, index in enumerate(offset))
    is_run = sizes[leading + 1 :] == whole[leading + 1 :]
    return start // encoding.block[0] if is_run and start % encoding.block[0] == 0 else None


def held_blocks(
    tensor: LazyTensor, encoding: Encoding, dim: int | None, ranges: Ranges
) -> Iterator[tuple[Block, list[tuple[slice, Tensor]]]]:
    """Yield each box that a shard needs, with chunks of its strips: their places, and their numbers in it."""
    numbers = block_numbers(layout.strips(encoding, tensor.shape, dim, ranges), CPU)
    step = layout.ceil_div(layout.CPU_CHUNK_ELEMENTS, encoding.block[0])
    for block in tensor.blocks:
        first = run_start(block, tensor.shape, encoding)
        assert first is not None
        edges = first, first + layout.ceil_div(prod(block.shape), encoding.block[0])
        start, stop = (int(torch.searchsorted(numbers, edge)) for edge in edges)
        places = [slice(each, min(each + step, stop)) for each in range(start, stop, step)]
        if places:
            yield block, [(place, numbers[place] - first) for place in places]


def take_blocks(flat: Tensor, numbers: Tensor, width: int) -> Tensor:
    """Return some blocks of a flat tensor, in rising order and on the CPU. A ragged last one is padded."""
    whole = len(flat) // width
    is_ragged = int(numbers[-1]) == whole
    indices = (numbers[:-1] if is_ragged else numbers).to(flat.device)
    blocks = flat[: whole * width].view(whole, width).index_select(0, indices).cpu()
    if not is_ragged:
        return blocks
    rest = flat[whole * width :].cpu()
    return torch.cat([blocks, F.pad(rest, (0, width - len(rest)))[None]])


def grid_of(shape: Sequence[int], tile: Sequence[int]) -> Shape:
    """Return the number of tiles along each dim."""
    return tuple(map(layout.ceil_div, shape, tile))


def _parts(tensor: LazyTensor) -> list[tuple[Block, Packed]]:
    return [(block, block.origin) for block in tensor.blocks if isinstance(block.origin, Packed)]


def _scale_dtype(encoding: Encoding) -> torch.dtype:
    return torch.float32 if encoding.scales == "float32" else torch.uint8


def _shaped(view: View, shape: Shape) -> View:
    return lambda: view().view(shape)


def _own_tile(block: Block, packed: Packed) -> Shape:
    """Return a part's tile, with the dims that stacking put before its own."""
    return (1,) * (len(block.shape) - len(packed.shape)) + packed.encoding.block


def _common_tile(tensor: LazyTensor) -> Shape:
    """Return the largest tile that never straddles two of the parts' tiles, which may end raggedly."""
    tile = [0] * len(tensor.shape)
    for block, packed in _parts(tensor):
        for dim, own in enumerate(_own_tile(block, packed)):
            tile[dim] = gcd(tile[dim], block.offset[dim], own if own < block.shape[dim] else 0)
    return tuple(size or whole for size, whole in zip(tile, tensor.shape))


def _tile_scales(tensor: LazyTensor, encoding: Encoding) -> LazyTensor:
    """Return the scale of each of the joint encoding's tiles."""

    def refined(block: Block, packed: Packed) -> Tensor:
        own_tile = _own_tile(block, packed)
        scales = packed.scales().cpu().view(grid_of(block.shape, own_tile))
        for dim, (size, own, joint) in enumerate(zip(block.shape, own_tile, encoding.block)):
            scales = scales.index_select(dim, torch.arange(0, size, joint, device=CPU) // own)
        return scales

    tile = encoding.block
    blocks = tuple(
        Block(grid_of(block.offset, tile), grid_of(block.shape, tile), partial(refined, block, packed))
        for block, packed in _parts(tensor)
    )
    return LazyTensor(grid_of(tensor.shape, tile), _scale_dtype(encoding), blocks)
