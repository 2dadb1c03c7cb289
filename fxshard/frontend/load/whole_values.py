"""Take whole weights from one opened model and give them to another, in the form in which they are kept."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fxshard.core.ops import decode, select_ranges
from fxshard.core.ranges import Ranges
from fxshard.frontend.load.quantised.packed import shard_of
from fxshard.frontend.load.source import Source


def read_whole(source: Source, name: str) -> Tensor:
    """Return a weight's floats, or its bytes if it is encoded."""
    read = source.read_encoded if name in source.encodings else source.read
    assert read is not None
    return read(name, None, ())


def with_whole_values(source: Source, values: Mapping[str, Tensor]) -> Source:
    """Return the model with other values for some weights, each as `read_whole` gives it."""

    def read_encoded(name: str, dim: int | None, ranges: Ranges) -> Tensor:
        if name not in values:
            assert source.read_encoded is not None
            return source.read_encoded(name, dim, ranges)
        shape = tuple(source.meta_model.get_parameter(name).shape)
        return shard_of(values[name], source.encodings[name], shape, dim, ranges)

    def read(name: str, dim: int | None, ranges: Ranges) -> Tensor:
        if name not in values:
            assert source.read is not None
            return source.read(name, dim, ranges)
        if encoding := source.encodings.get(name):
            weight = source.meta_model.get_parameter(name)
            return decode(read_encoded(name, dim, ranges), encoding, weight.shape, dim, ranges, weight.dtype)
        shard = values[name] if dim is None else select_ranges(values[name], dim, ranges)
        return shard.clone(memory_format=torch.contiguous_format)

    return replace(source, read=read, read_encoded=read_encoded if source.read_encoded else None)
