"""Recognise the quantised tensors of a checkpoint by their keys, and refuse those of other methods.

bitsandbytes 4-bit   X, X.absmax, X.quant_map, X.quant_state.bitsandbytes__nf4, and perhaps X.nested_...
bitsandbytes 8-bit   M.weight, M.SCB, M.weight_format
block-wise FP8       X, X_scale_inv
MXFP4                X_blocks, X_scales
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from fxshard.core import encoding as layout
from fxshard.core.encoding import Encoding, Shape
from fxshard.core.errors import FxshardError, first_line
from fxshard.core.ops.decoding import CODE_DTYPES
from fxshard.frontend.load.lazy_tensor import LazyTensor, materialise
from fxshard.frontend.load.quantised.packed import Packed, View, as_lazy, grid_of
from fxshard.frontend.load.quantised.quantise import INT8_MAX
from fxshard.frontend.load.quantised.settings import MXFP4, Quantisation, quantised_error

Tensors = Mapping[str, LazyTensor]

_FOUR_BIT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_FOUR_BIT_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_FP8_KINDS = {dtype: kind for kind, dtype in CODE_DTYPES.items() if dtype.is_floating_point}
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
# The last parts of keys that give a method away. The first that a checkpoint has names it.
_OTHER_METHODS = {
    "g_idx": "GPTQ",
    "qweight": "GPTQ or AWQ",
    "qzeros": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "ModelOpt",
    "weight_scale": "compressed-tensors, FBGEMM or BitNet",
    "weight_scales": "EETQ",
    "W_q": "HQQ",
    "_data": "Quanto",
    "_weight_qdata": "torchao",
    "codebooks": "AQLM",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "biases": "MLX",
    "absmax": "bitsandbytes, without its quant_state",
    "weight_scale_inv": "FP8, with scales for a weight that is not in FP8",
}


@dataclass(frozen=True)
class _Group:
    """The keys that together stand for one float tensor."""

    key: str  # which that tensor would have
    method: str
    keys: tuple[str, ...]  # the codes' first, and then the scales'
    unpack: Callable[["_Group", Tensors, Quantisation, bool], Packed]


def with_packed(
    name: str, tensors: Tensors, quantisation: Quantisation | None, is_transposed: Callable[[str], bool]
) -> dict[str, LazyTensor]:
    """Return a checkpoint with the floats that they stand for in place of its codes and scales.

    `is_transposed` tells the keys whose weight the model keeps as [input channels, output channels].
    """
    result = float_tensors(tensors)
    for group in _groups(tensors):
        if quantisation is None or quantisation.method != group.method:
            raise FxshardError(
                f"{name} is quantised ({group.method}), as {group.keys[1]} shows, but its config does not "
                "say so. Restore the quantization_config in config.json."
            )
        try:
            result[group.key] = as_lazy(group.unpack(group, tensors, quantisation, is_transposed(group.key)))
        except (ValueError, KeyError, TypeError, IndexError) as error:
            cause = f"it lacks {error}." if isinstance(error, KeyError) else first_line(error)
            raise FxshardError(
                f"Can't read {group.key} of {name}, which is quantised ({group.method}): {cause} "
                "Download the checkpoint again, or use the unquantised model."
            ) from error
    return result


def float_tensors(tensors: Tensors) -> dict[str, LazyTensor]:
    """Return a checkpoint's tensors without the codes and scales."""
    packed = {key for group in _groups(tensors) for key in group.keys}
    return {key: tensor for key, tensor in tensors.items() if key not in packed}


def check_no_other_method(name: str, tensors: Tensors, is_models_own: Callable[[str], bool]) -> None:
    """Refuse the keys of other methods. Dropping them would leave weights unscaled, or newly initialised."""
    found = {key.rpartition(".")[2]: key for key in tensors}
    for ending, method in _OTHER_METHODS.items():
        if ending in found and not is_models_own(found[ending]):
            raise quantised_error(name, f"{method}, as {found[ending]} shows")


def _groups(tensors: Tensors) -> Iterator[_Group]:
    for key, tensor in tensors.items():
        module = key.removesuffix("weight")
        if match := _FOUR_BIT_STATE.fullmatch(key):
            parts = (f"{match[1]}.{part}" for part in _FOUR_BIT_PARTS)
            yield _Group(match[1], "bitsandbytes", (match[1], key, *parts), _four_bit)
        elif tensor.dtype == torch.int8 and f"{module}SCB" in tensors:
            yield _Group(key, "bitsandbytes", (key, f"{module}SCB", f"{module}weight_format"), _eight_bit)
        elif key.endswith("_blocks") and (scales := f"{key.removesuffix('_blocks')}_scales") in tensors:
            yield _Group(key.removesuffix("_blocks"), "mxfp4", (key, scales), _mxfp4)
        elif tensor.dtype in CODE_DTYPES.values():
            candidates = f"{key}_scale_inv", f"{module}scale", f"{module}qscale_weight"
            if found := next((x for x in candidates if x in tensors), None):
                yield _Group(key, "fp8", (key, found), _fp8)


def _four_bit(group: _Group, tensors: Tensors, quantisation: Quantisation, transposed: bool) -> Packed:
    codes, absmax = tensors[group.key], tensors[f"{group.key}.absmax"]
    state = json.loads(bytes(materialise(tensors[group.keys[1]]).tolist()))
    is_nested = "nested_offset" in state
    scales = "nested" if is_nested else "float32"
    encoding = Encoding(state["quant_type"], (int(state["blocksize"]),), scales, transposed)
    shape = layout.stored_order(encoding, tuple(map(int, state["shape"])))
    _require(encoding.kind in layout.BITSANDBYTES_KINDS, f"its type {encoding.kind} is unknown")
    for fault in encoding.faults(shape):
        raise ValueError(f"{fault}.")
    blocks, code_bytes = layout.ceil_div(prod(shape), encoding.block[0]), layout.ceil_div(prod(shape), 2)
    fits = (
        prod(codes.shape) == layout.ceil_div(code_bytes, codes.dtype.itemsize)
        and prod(absmax.shape) == blocks
    )
    _require(fits and (absmax.dtype == torch.uint8) == is_nested, "its codes or scales don't fit its shape")

    def flat_scales() -> Tensor:
        # A layer that has run on a CPU with AVX512-BF16 saves them as [block in the row, row].
        values = materialise(absmax).t().flatten()
        return values if is_nested else values.float()

    nested = _nesting(group.key, tensors, state, blocks) if is_nested else None
    return Packed(encoding, shape, _flat_bytes(codes), flat_scales, nested)


def _nesting(key: str, tensors: Tensors, state: Mapping[str, float], blocks: int) -> View:
    """Return the way to what bitsandbytes' double quantisation adds."""
    parts = tensors[f"{key}.nested_quant_map"], tensors[f"{key}.nested_absmax"]
    expected = [(layout.NESTED_TABLE,), (layout.ceil_div(blocks, layout.NESTED_GROUP),)]
    fits = state["nested_blocksize"] == layout.NESTED_GROUP and [x.shape for x in parts] == expected
    _require(fits, f"its scales are not nested in groups of {layout.NESTED_GROUP}")
    offset = torch.tensor([float(state["nested_offset"])], dtype=torch.float32, device="cpu")
    return lambda: torch.cat([offset, *(materialise(x).to("cpu", torch.float32) for x in parts)])


def _eight_bit(group: _Group, tensors: Tensors, quantisation: Quantisation, transposed: bool) -> Packed:
    codes, largest, order = tensors[group.key], tensors[group.keys[1]], tensors.get(group.keys[2])
    _require(order is None or not materialise(order).any(), "its codes are in a GPU's tiles, and not in rows")
    _require(len(codes.shape) == 2 and largest.shape == codes.shape[:1], "it has not one scale for each row")

    def in_models_order(x: Tensor) -> Tensor:
        return x.T if transposed else x

    return Packed(
        Encoding("int8", (codes.shape[1], 1) if transposed else (1, codes.shape[1])),
        codes.shape[::-1] if transposed else codes.shape,
        lambda: in_models_order(materialise(codes).view(torch.uint8)),
        lambda: in_models_order(materialise(largest).float()[:, None] / INT8_MAX),
    )


def _mxfp4(group: _Group, tensors: Tensors, quantisation: Quantisation, transposed: bool) -> Packed:
    codes, scales = (tensors[key] for key in group.keys)
    (length,), encoding = MXFP4.block, replace(MXFP4, transposed=transposed)
    are_bytes = codes.dtype == torch.uint8 and scales.dtype in _EXPONENT_DTYPES
    fits = len(scales.shape) >= 2 and codes.shape == (*scales.shape, length // 2)
    _require(are_bytes and fits, f"it has not one e8m0 scale for {length} codes")
    shape = layout.stored_order(encoding, (*scales.shape[:-1], scales.shape[-1] * length))
    return Packed(encoding, shape, _flat_bytes(codes), _flat_bytes(scales))


def _fp8(group: _Group, tensors: Tensors, quantisation: Quantisation, transposed: bool) -> Packed:
    codes, scales = (tensors[key] for key in group.keys)
    has_exponents = scales.dtype in _EXPONENT_DTYPES
    _require(len(codes.shape) >= 2, "it is no matrix")
    if codes.dtype == torch.int8:  # two codes of MXFP4 in each byte
        (length,), shape = MXFP4.block, (*codes.shape[:-1], 2 * codes.shape[-1])
        fits = scales.shape[:-1] == shape[:-1] and scales.shape[-1] * length == shape[-1]
        _require(has_exponents and fits, f"it is int8, but has not one e8m0 scale for {length} codes")
        return Packed(MXFP4, shape, _flat_bytes(codes), _flat_bytes(scales))
    assert quantisation.linear is not None
    tile = _tile_of(codes.shape, scales.shape, quantisation.linear.block)

    def grid() -> Tensor:
        values = materialise(scales).reshape(grid_of(codes.shape, tile))
        return values.view(torch.uint8) if has_exponents else values.float()

    encoding = Encoding(_FP8_KINDS[codes.dtype], tile, "e8m0" if has_exponents else "float32")
    return Packed(encoding, codes.shape, lambda: materialise(codes).view(torch.uint8), grid)


def _tile_of(shape: Shape, grid: Shape, stated: Shape) -> Shape:
    """Return the config's tile if the scales have its grid. Else the grid must divide the weight evenly."""
    leading = (1,) * (len(shape) - 2)
    if all(stated) and grid == grid_of(shape, leading + stated):
        return leading + stated
    if prod(grid) == 1:
        return shape
    if grid == shape[:-2]:  # one scale for each expert
        return leading + shape[-2:]
    divides = len(grid) == len(shape) and all(tiles and size % tiles == 0 for size, tiles in zip(shape, grid))
    _require(divides, f"scales of the shape {grid} fit neither its shape {shape} nor weight_block_size")
    return grid_of(shape, grid)


def _flat_bytes(tensor: LazyTensor) -> View:
    return lambda: materialise(tensor).flatten().view(torch.uint8)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"{fault}.")
