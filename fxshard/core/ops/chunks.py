"""Fills a cache entry with one chunk of a prompt after the other."""

from torch import Tensor


def fill(chunk: Tensor, dim: int, start: int, length: int, entries: dict[int, Tensor], key: int) -> Tensor:
    """Write a chunk into the entry `key`, which has `length` positions in `dim`, and return the entry.

    `entries` lasts from a call's first chunk to its last. The positions of later chunks are zeros.
    """
    if key not in entries:
        entries[key] = chunk.new_zeros(*chunk.shape[:dim], length, *chunk.shape[dim + 1 :])
    entries[key].narrow(dim, start, chunk.shape[dim]).copy_(chunk)
    return entries[key]
