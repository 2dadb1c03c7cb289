"""Turn the bytes of an encoded shard into floats. core/encoding.py describes those bytes."""

import importlib
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from math import prod
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from fxshard.core import encoding as layout
from fxshard.core.encoding import Encoding, Shape, Strips
from fxshard.core.errors import FxshardError, first_line
from fxshard.core.ranges import Ranges, count

CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2}
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of MXFP4's codes, whose high bit is the sign
_E8M0_BIAS = 127
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# For longer blocks bitsandbytes leaves its CPU kernel for torch.compile, which needs a C++ compiler.
_LONGEST_CPU_KERNEL_BLOCK = 1024


def decode(
    data: Tensor, encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges, dtype: torch.dtype
) -> Tensor:
    """Return the contiguous shard that `data` encodes: those ranges of `dim` of a weight of some shape.

    Each element is the float32 product of its code's value and its scale, rounded once to `dtype`.
    """
    shape, ranges = tuple(shape), tuple((start, stop) for start, stop in ranges)
    local = layout.shard_shape(shape, dim, ranges)
    if not prod(local):
        return data.new_empty(local, dtype=dtype)
    if data.storage_offset() % layout.ALIGNMENT_BYTES:
        data = data.clone()
    nested, scales, codes = split_sections(data, layout.sections(encoding, shape, dim, ranges))
    if not encoding.has_strips:
        result = data.new_empty(local, dtype=dtype)
        grid = tuple(map(count, layout.tiles(encoding, shape, dim, ranges)))
        codes = codes.view(CODE_DTYPES[encoding.kind]).view(local)
        boxed = layout.box(shape, dim, ranges)
        _decode_tiles(result, codes, _float_scales(scales, encoding).view(grid), encoding, boxed)
        return result
    held = layout.strips(encoding, shape, dim, ranges)
    scales = nested_scales(scales, nested, held) if len(nested) else _float_scales(scales, encoding)
    codes = codes.view(held.count, -1)
    if _has_kernel(encoding, data, dtype) and not encoding.transposed and 2 * codes.numel() == prod(local):
        return _decode_blocks(codes, scales, encoding, dtype).view(local)
    result = data.new_empty(local, dtype=dtype)
    stored = result.mT if encoding.transposed else result
    if dim is None or layout.stored_dim(encoding, shape, dim) == 0:
        _decode_runs(stored, codes, scales, encoding, held)
    else:
        _decode_lines(stored, codes, scales, encoding, held, layout.stored_dim(encoding, shape, dim))
    return result


def split_sections(data: Tensor, sections: layout.Sections) -> list[Tensor]:
    """Return views of a shard's bytes: what nested scales need, the scales, and the codes."""
    if data.dtype != torch.uint8 or data.shape != (sections.total_bytes,):
        raise FxshardError(
            f"An encoded shard of {sections.total_bytes:,} bytes is now {data.dtype} of the shape "
            f"{tuple(data.shape)}. Quantised weights can't be cast or replaced."
        )
    sizes = sections.nested_bytes, sections.scale_bytes, sections.code_bytes
    return [data.narrow(0, start, size) for start, size in zip(sections.starts, sizes)]


def block_numbers(held: Strips, device: torch.device) -> Tensor:
    """Return the number that each of a shard's blocks has in the whole weight, in rising order."""
    in_line = torch.cat([torch.arange(*span, dtype=torch.int32, device=device) for span in held.blocks])
    lines = torch.arange(held.lines, dtype=torch.int32, device=device)
    return in_line.add(lines[:, None], alpha=held.line_blocks).flatten()


def nested_scales(scales: Tensor, nested: Tensor, held: Strips) -> Tensor:
    """Return the float32 scales that bitsandbytes' double quantisation stores as bytes."""
    floats = nested.view(torch.float32)
    offset, table, group_scales = (
        floats[:1],
        floats[1:][: layout.NESTED_TABLE],
        floats[1 + layout.NESTED_TABLE :],
    )
    result = table.index_select(0, scales.int())
    groups = block_numbers(held, scales.device).floor_divide_(layout.NESTED_GROUP)
    groups.clamp_(max=len(group_scales) - 1)  # the padding of the last line is in no group
    return result.mul_(group_scales.index_select(0, groups)).add_(offset)


def bitsandbytes_functions() -> ModuleType:
    """Return `bitsandbytes.functional`, or say how to install it."""
    try:
        return importlib.import_module("bitsandbytes.functional")
    except ImportError as error:
        raise FxshardError(
            f"NF4 and FP4 weights need the package bitsandbytes ({first_line(error)}) "
            "Install it: pip install 'fxshard[bitsandbytes]'."
        ) from error


def _float_scales(scales: Tensor, encoding: Encoding) -> Tensor:
    return (
        scales.float().sub_(_E8M0_BIAS).exp2_() if encoding.scales == "e8m0" else scales.view(torch.float32)
    )


def _has_kernel(encoding: Encoding, data: Tensor, dtype: torch.dtype) -> bool:
    on_device = data.is_cuda or (data.is_cpu and encoding.block[0] <= _LONGEST_CPU_KERNEL_BLOCK)
    return on_device and encoding.kind in layout.BITSANDBYTES_KINDS and dtype in _KERNEL_DTYPES


def _decode_blocks(codes: Tensor, scales: Tensor, encoding: Encoding, dtype: torch.dtype) -> Tensor:
    """Return the elements of whole blocks of four-bit codes, by [block, element]."""
    (block,) = encoding.block
    if _has_kernel(encoding, codes, dtype):
        functions = bitsandbytes_functions()
        state = functions.QuantState(
            scales, (len(codes), block), blocksize=block, quant_type=encoding.kind, dtype=dtype
        )
        # Codes of the shape [1, n] would mean a transposed weight to it.
        return functions.dequantize_4bit(codes.view(-1, 1), state)
    # MXFP4's values are exact in any dtype. The others must not be rounded before they are scaled.
    exact = dtype if encoding.kind == "mxfp4" and dtype in _KERNEL_DTYPES else torch.float32
    pairs = _pair_table(encoding.kind, exact, codes.device).index_select(0, codes.flatten().int())
    return pairs.view(exact).view(-1, block).mul_(scales[:, None]).to(dtype)


@cache
def _pair_table(kind: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the two values that each byte stands for, as one integer, so that a lookup moves both."""
    with torch.inference_mode(False):
        if kind == "mxfp4":
            magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=dtype, device="cpu")
            values = torch.cat([magnitudes, -magnitudes])
            pairs = torch.cartesian_prod(values, values).flip(1)  # the low half of a byte comes first
        else:
            values = bitsandbytes_functions().get_4bit_type(kind, device="cpu").to(dtype)
            pairs = torch.cartesian_prod(values, values)
        return pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten().to(device)


def _decode_runs(result: Tensor, codes: Tensor, scales: Tensor, encoding: Encoding, held: Strips) -> None:
    """Fill a shard of the first dim, whose elements are a few runs of the flattened weight."""
    (block,), width = encoding.block, prod(result.shape[1:])
    step, row = layout.chunk_length(result.shape, result.is_cpu) * width, 0
    for run_start, run_stop in held.elements:
        for start in range(run_start, run_stop, step):
            size = min(step, run_stop - start)
            blocks = slice(start // block, layout.ceil_div(start + size, block))
            chunk = result.narrow(0, row, size // width)
            values = _decode_blocks(codes[blocks], scales[blocks], encoding, result.dtype)
            chunk.copy_(values.flatten().narrow(0, start % block, size).view(chunk.shape))
            row += len(chunk)
            del values  # before the next chunk is allocated


def _decode_lines(
    result: Tensor, codes: Tensor, scales: Tensor, encoding: Encoding, held: Strips, dim: int
) -> None:
    """Fill a shard of a later dim, which has the same elements of every line."""
    period = prod(result.shape[dim:])  # the shard's elements at one index of the dims before `dim`
    periods_a_line, periods_a_row = count(held.elements) // period, prod(result.shape[1:dim])
    blocks_a_line, step = count(held.blocks), layout.chunk_length(result.shape, result.is_cpu)
    for row in range(0, len(result), step):
        chunk = result[row : row + step]
        first, periods = row * periods_a_row, len(chunk) * periods_a_row
        lines = range(first // periods_a_line, layout.ceil_div(first + periods, periods_a_line))
        blocks = slice(lines.start * blocks_a_line, lines.stop * blocks_a_line)
        values = _decode_blocks(codes[blocks], scales[blocks], encoding, result.dtype).view(len(lines), -1)
        own = [values[:, start:stop] for start, stop in held.elements]
        values = (own[0] if len(own) == 1 else torch.cat(own, 1)).reshape(-1, period)
        chunk.copy_(values.narrow(0, first % periods_a_line, periods).view(chunk.shape))
        del values, own  # before the next chunk is allocated


class _Span(NamedTuple):
    """Consecutive tiles along one dim, of which a shard has equally many indices."""

    start: int  # in the shard
    first_tile: int  # among the shard's
    tiles: int
    width: int


def _decode_tiles(
    result: Tensor, codes: Tensor, scales: Tensor, encoding: Encoding, box: tuple[Ranges, ...]
) -> None:
    """Fill a shard of eight-bit codes, which every float dtype holds exactly, and scale it in place."""
    result.copy_(codes)
    # An accelerator's kernel widens its operands to float32 as it goes. The CPU's makes copies for that.
    longest = [layout.chunk_length(result.shape, True) if result.is_cpu else len(result), *result.shape[1:]]
    for spans in product(*map(_spans, box, encoding.block, longest)):
        part = result[tuple(slice(x.start, x.start + x.tiles * x.width) for x in spans)]
        part_scales = scales[tuple(slice(x.first_tile, x.first_tile + x.tiles) for x in spans)]
        by_tile = part.view([size for x in spans for size in (x.tiles, x.width)])
        by_tile.mul_(part_scales.view([size for x in spans for size in (x.tiles, 1)]))


@lru_cache(maxsize=1 << 12)
def _spans(ranges: Ranges, block: int, longest: int) -> tuple[_Span, ...]:
    """Cut a shard's indices along one dim into spans of at most `longest`."""

    def cut() -> Iterator[_Span]:
        position, tile, last_tile = 0, -1, -1  # `tile` counts the shard's tiles, and `last_tile` the weight's
        for start, stop in ranges:
            while start < stop:
                room = min(stop - start, longest)
                width = min(room, block - start % block)
                tiles = room // block if width == block else 1
                tile += start // block != last_tile
                yield _Span(position, tile, tiles, width)
                position, start, tile = position + tiles * width, start + tiles * width, tile + tiles - 1
                last_tile = (start - 1) // block

    return tuple(cut())
