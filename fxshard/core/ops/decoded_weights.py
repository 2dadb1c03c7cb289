"""Decodes a weight for one use. Autograd saves its bytes, and the backward pass decodes them again."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fxshard.core.encoding import Encoding, Shape
from fxshard.core.ops.decoding import decode
from fxshard.core.ops.saving import Pack, Unpack, View, memory_of, saving_through
from fxshard.core.ranges import Ranges


class EncodedShard(NamedTuple):
    """What some bytes stand for: those ranges of `dim` of a weight of some shape."""

    encoding: Encoding
    shape: Shape
    dim: int | None
    ranges: Ranges


class _Origin(NamedTuple):
    """How some memory was filled."""

    data: Tensor
    decoder: Callable[[Tensor], Tensor]


_DECODED: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin] = weakref.WeakKeyDictionary()
_IS_DECODING_AGAIN = ContextVar("is_decoding_again", default=False)


def decoded(data: Tensor, shard: EncodedShard, dtype: torch.dtype) -> Tensor:
    """Return the floats of an encoded shard."""

    def decoder(stored: Tensor) -> Tensor:
        return decode(stored, *shard, dtype)

    result = decoder(data)
    if torch.is_grad_enabled():
        _DECODED[result.untyped_storage()] = _Origin(data, decoder)
    return result


@contextlib.contextmanager
def decoding_again() -> Iterator[None]:
    """Within this context, autograd saves no result of `decoded`, nor any view of one."""
    token = _IS_DECODING_AGAIN.set(True)
    try:
        with saving_through(_save_bytes):
            yield
    finally:
        _IS_DECODING_AGAIN.reset(token)


def is_decoding_again() -> bool:
    return _IS_DECODING_AGAIN.get()


def _save_bytes(x: Tensor, outer: Pack) -> Unpack:
    memory = memory_of(x)
    if memory is None or memory not in _DECODED:
        return outer(x)
    data, decoder = _DECODED[memory]
    saved_data, view = outer(data), View.of(x)
    return lambda: view.into(decoder(saved_data()))
