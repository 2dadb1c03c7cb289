"""The encodings in which a frozen weight can be stored, and the sizes of their shards.

An element is `value of its code * scale of its block`. A shard is one flat tensor of bytes: the scales of the
blocks that it touches, and then its codes. Blocks are those of the whole weight, so the numbers do not depend
on the layout. They come in two forms:

    strips   Of four-bit codes: runs of the flattened weight. A shard holds each block that it touches whole.
    tiles    Of eight-bit codes: boxes, of which the last may be ragged. A shard holds only its own codes.

This never imports torch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod

from fxshard.core.ranges import Ranges, count, merged, moved, positions, tiled

Shape = tuple[int, ...]

CODE_BITS = {"nf4": 4, "fp4": 4, "mxfp4": 4, "int8": 8, "fp8": 8, "fp8-e5m2": 8}
BITSANDBYTES_KINDS = ("nf4", "fp4")  # bitsandbytes makes and decodes these
# An e8m0 scale is the power of two `2 ** (byte - 127)`. A nested one is bitsandbytes' double quantisation:
# `table[byte] * scale of its group + offset`, where a group is NESTED_GROUP consecutive blocks.
SCALE_BYTES = {"float32": 4, "e8m0": 1, "nested": 1}
NESTED_GROUP = 256
NESTED_TABLE = 256

ALIGNMENT_BYTES = 16  # of each section of a shard, as vector loads need
# Decoding that needs temporaries goes by chunks of about this many elements, or of one index of the first
# dim. A CPU's should stay in its cache, and an accelerator's should outlast the launch of a kernel.
CPU_CHUNK_ELEMENTS = 2**19
ACCELERATOR_CHUNK_ELEMENTS = 2**24


@dataclass(frozen=True)
class Encoding:
    """How a weight is quantised."""

    kind: str  # one of CODE_BITS
    block: tuple[int, ...] = (64,)  # the length of a strip, or a tile's size along each dim
    scales: str = "float32"  # one of SCALE_BYTES
    transposed: bool = False  # strips run along the weight with its last two dims swapped

    @property
    def bits(self) -> int:
        return CODE_BITS[self.kind]

    @property
    def has_strips(self) -> bool:
        return self.bits == 4

    def faults(self, shape: Shape) -> Iterator[str]:
        """Describe each way in which this is no encoding of a weight of some shape."""
        if self.kind not in CODE_BITS or self.scales not in SCALE_BYTES:
            yield f"the encoding {self.kind} with {self.scales} scales is unknown"
        elif not shape or min(shape) < 1 or min(self.block, default=0) < 1:
            yield "an encoded weight and its blocks can't be empty"
        elif len(self.block) != (1 if self.has_strips else len(shape)):
            yield f"{self.kind} has no blocks of the shape {self.block}"
        elif self.has_strips and (self.block[0] % 2 or (self.transposed and len(shape) < 2)):
            yield f"{self.kind} needs blocks of an even length, and two dims to transpose"
        elif not self.has_strips and (self.transposed or self.scales == "nested"):
            yield f"{self.kind} is neither transposed nor nested"


@dataclass(frozen=True)
class Strips:
    """Which blocks of the flattened weight a shard holds.

    The flattened weight is cut into `lines`, of `line_blocks` blocks each, so that the shard has the same
    part of every line. A line is one index of the dims before the sharded one, or as many as end with a
    block. The last line is padded.
    """

    lines: int
    line_blocks: int
    blocks: Ranges  # those of each line that the shard touches
    elements: Ranges  # the shard's own, among the elements of these blocks side by side

    @property
    def count(self) -> int:
        return self.lines * count(self.blocks)


@dataclass(frozen=True)
class Sections:
    """The sizes of the parts of an encoded shard, in their order."""

    nested_bytes: int  # in float32: the offset, the table, and the scales of all the weight's groups
    scale_bytes: int
    code_bytes: int

    @property
    def starts(self) -> tuple[int, int, int]:
        return 0, _aligned(self.nested_bytes), _aligned(self.nested_bytes) + _aligned(self.scale_bytes)

    @property
    def total_bytes(self) -> int:
        return self.starts[-1] + _aligned(self.code_bytes)


def encoded_bytes(encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges) -> int:
    """Return the size of a shard: those ranges of `dim` of a weight, or all of it if `dim` is None."""
    return sections(encoding, shape, dim, ranges).total_bytes


def decoding_bytes(
    encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges, itemsize: int, on_cpu: bool = False
) -> int:
    """Return the most that decoding a shard allocates besides its result, whose elements have `itemsize`."""
    local = shard_shape(shape, dim, ranges)
    if not prod(local):
        return 0
    scales = sections(encoding, shape, dim, ranges).scale_bytes // SCALE_BYTES[encoding.scales]
    # Scales become float32. Nested ones take int32 indices and the groups' scales on the way.
    scale_bytes = scales * {"float32": 0, "e8m0": 4, "nested": 12}[encoding.scales]
    # The CPU multiplies half-precision values by float32 scales in two float32 copies.
    product_bytes = 8 if on_cpu and itemsize < 4 else 0
    if not encoding.has_strips:
        return scale_bytes + product_bytes * prod(local[1:]) * chunk_length(local, on_cpu)
    held = strips(encoding, shape, dim, ranges)
    has_kernel = encoding.kind in BITSANDBYTES_KINDS
    if has_kernel and not encoding.transposed and held.count * encoding.block[0] == prod(local):
        return scale_bytes
    length = stored_order(encoding, local)[0]
    chunk = held.count * encoding.block[0] * chunk_length(stored_order(encoding, local), on_cpu) // length
    lookup_bytes = 0 if has_kernel else max(2, product_bytes)  # an int32 index for each pair of codes
    selection_bytes = itemsize if len(held.elements) > 1 and held.lines > 1 else 0
    return scale_bytes + chunk * (itemsize + max(lookup_bytes, selection_bytes))


@lru_cache(maxsize=1 << 14)
def sections(encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges) -> Sections:
    """Return the sizes of a shard's parts."""
    if not encoding.has_strips:
        scales = prod(map(count, tiles(encoding, shape, dim, ranges)))
        return Sections(0, scales * SCALE_BYTES[encoding.scales], prod(shard_shape(shape, dim, ranges)))
    (block,), blocks = encoding.block, strips(encoding, shape, dim, ranges).count
    groups = ceil_div(prod(shape), block * NESTED_GROUP)
    nested_bytes = 4 * (1 + NESTED_TABLE + groups) if encoding.scales == "nested" and blocks else 0
    return Sections(nested_bytes, blocks * SCALE_BYTES[encoding.scales], blocks * block // 2)


@lru_cache(maxsize=1 << 12)
def strips(encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges) -> Strips:
    """Return the blocks that a shard of four-bit codes holds."""
    (block,), shape = encoding.block, stored_order(encoding, shape)
    dim, ranges = (0, ((0, shape[0]),)) if dim is None else (stored_dim(encoding, shape, dim), ranges)
    outer, period = prod(shape[:dim]), prod(shape[dim:])
    joined = min(block // gcd(period, block), outer)  # this many periods end where a block does
    wanted = tiled(moved(ranges, scale=prod(shape[dim + 1 :])), period, joined)
    blocks = touched(wanted, block)
    elements = positions(wanted, moved(blocks, scale=block))
    return Strips(ceil_div(outer, joined), ceil_div(joined * period, block), blocks, elements)


def tiles(encoding: Encoding, shape: Shape, dim: int | None, ranges: Ranges) -> tuple[Ranges, ...]:
    """Return the tiles that a shard of eight-bit codes touches, along each dim."""
    return tuple(map(touched, box(shape, dim, ranges), encoding.block))


def touched(ranges: Ranges, block: int) -> Ranges:
    """Return the numbers of the blocks that some indices lie in."""
    return merged((start // block, ceil_div(stop, block)) for start, stop in ranges if stop > start)


def box(shape: Shape, dim: int | None, ranges: Ranges) -> tuple[Ranges, ...]:
    """Return a shard's ranges along each dim."""
    return tuple(ranges if each == dim else ((0, size),) for each, size in enumerate(shape))


def shard_shape(shape: Shape, dim: int | None, ranges: Ranges) -> Shape:
    return tuple(map(count, box(shape, dim, ranges)))


def stored_order(encoding: Encoding, sizes: Shape) -> Shape:
    """Return something that each dim has, in the order in which the codes have the dims."""
    return (*sizes[:-2], sizes[-1], sizes[-2]) if encoding.transposed else sizes


def stored_dim(encoding: Encoding, shape: Shape, dim: int) -> int:
    """Return where one of a weight's dims is among those of its codes."""
    return stored_order(encoding, tuple(range(len(shape))))[dim]


def chunk_length(shape: Shape, on_cpu: bool) -> int:
    """Return how many indices of a tensor's first dim are worked on at once."""
    elements = CPU_CHUNK_ELEMENTS if on_cpu else ACCELERATOR_CHUNK_ELEMENTS
    return max(min(elements // max(prod(shape[1:]), 1), shape[0]), 1)


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT_BYTES) * ALIGNMENT_BYTES
