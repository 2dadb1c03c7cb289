"""Quantise a shard of a weight, a chunk at a time, to the numbers that the whole weight would get."""

from dataclasses import replace
from functools import cache
from math import prod

import torch
from torch import Tensor

from fxshard.core import encoding as layout
from fxshard.core.encoding import Encoding
from fxshard.core.ops.decoding import bitsandbytes_functions
from fxshard.core.ops.shards import select_ranges
from fxshard.core.ranges import Ranges, count
from fxshard.frontend.load import lazy_tensor
from fxshard.frontend.load.lazy_tensor import LazyTensor
from fxshard.frontend.load.quantised.packed import empty_shard, held_blocks, run_start, take_blocks

INT8_MAX = 127


def encode(values: Tensor, encoding: Encoding, dim: int | None, ranges: Ranges) -> Tensor:
    """Return the bytes of a shard of a weight that is at hand whole."""
    return quantise(lazy_tensor.from_tensor(values), values.dtype, encoding, dim, ranges)


def quantise(
    tensor: LazyTensor, dtype: torch.dtype, encoding: Encoding, dim: int | None, ranges: Ranges
) -> Tensor:
    """Return the bytes of a shard in NF4 or int8. The values are first rounded to the model's `dtype`.

    It happens on the CPU, so that the numbers do not depend on the device either.
    """
    data, (_, scales, codes) = empty_shard(encoding, tensor.shape, dim, ranges)
    if len(data):
        fill = _fill_strips if encoding.has_strips else _fill_channels
        fill(codes, scales.view(torch.float32), tensor, dtype, encoding, dim, ranges)
    return data


def _fill_strips(
    codes: Tensor,
    scales: Tensor,
    tensor: LazyTensor,
    dtype: torch.dtype,
    encoding: Encoding,
    dim: int | None,
    ranges: Ranges,
) -> None:
    """Have bitsandbytes quantise the blocks that the shard touches, which are all that is read."""
    (length,), codes = encoding.block, codes.view(len(scales), -1)
    if any(run_start(block, tensor.shape, encoding) is None for block in tensor.blocks):
        tensor = lazy_tensor.from_tensor(lazy_tensor.materialise(tensor))  # strips straddle its parts
    for block, chunks in held_blocks(tensor, encoding, dim, ranges):
        flat = (block.view().mT if encoding.transposed else block.view()).reshape(-1)
        for place, numbers in chunks:
            values = take_blocks(flat, numbers, length).flatten().to(dtype).float()
            # It rounds a ragged last block in another way than a padded one.
            padding = max((int(numbers[-1]) + 1) * length - len(flat), 0)
            packed, state = bitsandbytes_functions().quantize_4bit(
                values[: len(values) - padding], blocksize=length, quant_type=encoding.kind
            )
            codes[place].view(-1)[: len(packed)] = packed.flatten()
            scales[place] = state.absmax


def _fill_channels(
    codes: Tensor,
    scales: Tensor,
    tensor: LazyTensor,
    dtype: torch.dtype,
    encoding: Encoding,
    dim: int | None,
    ranges: Ranges,
) -> None:
    """Quantise each output channel by itself: `code = round(127 * x / max |x|)`, as LLM.int8() does.

    A shard of the input dim needs each channel's largest element, and so reads its channels whole.
    """
    input_dim = encoding.block.index(max(encoding.block))
    chunked = 1 if input_dim == 0 else 0
    local = layout.shard_shape(tensor.shape, dim, ranges)
    codes = codes.view(torch.int8).view(local)
    scales = scales.view(tuple(map(count, layout.tiles(encoding, tensor.shape, dim, ranges))))
    step = max(layout.CPU_CHUNK_ELEMENTS * tensor.shape[chunked] // prod(tensor.shape), 1)
    # A part that has to be computed is kept while the chunks pass through it.
    tensor = replace(tensor, blocks=tuple(replace(x, view=cache(x.view)) for x in tensor.blocks))
    position = 0
    for run_first, run_stop in layout.box(tensor.shape, dim, ranges)[chunked]:
        for start in range(run_first, run_stop, step):
            size = min(step, run_stop - start)
            chunk = lazy_tensor.narrow(tensor, chunked, start, size)
            values = lazy_tensor.read(
                chunk, None if dim in (chunked, input_dim) else dim, ranges, dtype
            ).float()
            largest = values.abs()
            if encoding.block[input_dim] > 1:
                largest = largest.amax(input_dim, keepdim=True)
            if dim == input_dim:
                values = select_ranges(values, input_dim, ranges)
            factors = (INT8_MAX / largest).nan_to_num_(posinf=0.0)  # a channel of zeros stays so
            codes.narrow(chunked, position, size).copy_(values.mul_(factors).round_())
            scales.narrow(chunked, position, size).copy_(largest / INT8_MAX)
            position += size
