"""Cache entries that stay on their ranks. transformers' cache has handles to them in their place."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.sharding import Shard, Sharding
from fxshard.runtime.generation.replicas import Replicas, Shards
from fxshard.runtime.generation.steps import prompt_rows

ReplicaRows = tuple[range, ...] | None  # each replica's rows of the first dim; None if they are not divided

_ABOUT_IT = {"size", "dim", "numel", "nelement", "is_floating_point", "element_size", "__len__", "__hash__"}
_PROPERTIES = {"shape", "dtype", "device", "ndim", "requires_grad", "is_meta", "is_cuda", "is_cpu", "grad_fn"}
# Reordering beams, cropping, resetting and regrouping rows. Each rank does these to its own shard.
_ON_EACH_RANK = {
    "index_select", "__getitem__", "repeat_interleave", "clone", "detach", "contiguous", "unsqueeze",
    "squeeze", "cat", "stack", "narrow", "select", "zero_",
}  # fmt: skip
# These choose rows if their dim is 0. The number is that argument's position, after the tensor.
_CHOOSING = {"index_select": 0, "narrow": 0, "select": 0, "repeat_interleave": 1}


class CacheHandle(Tensor):
    """Has the whole entry's shape, and the shards of the ranks in this process."""

    stage: int
    sharding: Sharding
    shards: Shards
    rows: ReplicaRows

    @staticmethod
    def __new__(
        cls: type, size: Sequence[int], dtype: torch.dtype, device: torch.device, *rest: object
    ) -> "CacheHandle":
        return torch_private.tensor_without_data(cls, size, None, dtype, device)

    def __init__(
        self,
        size: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        stage: int,
        sharding: Sharding,
        shards: Shards,
        replicas: Replicas,
        rows: ReplicaRows = None,
    ) -> None:
        self.stage, self.sharding, self.shards = stage, sharding, shards
        self.replicas, self.rows = replicas, _if_divided(rows)
        # These are read for every token, which is quicker without a dispatch.
        self.whole_shape, self.element_type = tuple(size), dtype
        self.sharded_dim = sharding.dim if isinstance(sharding, Shard) else None

    def with_rows(self, chosen: Sequence[int] | None, rows: ReplicaRows) -> "CacheHandle":
        """Return the `chosen` rows of this entry, or all of them, divided among the replicas as in `rows`."""
        if chosen is None and _if_divided(rows) == self.rows:
            return self
        replicas, (count, *row_shape) = self.replicas, self.whole_shape
        chosen = range(count) if chosen is None else chosen
        replicas.agree_on(chosen)
        held = replicas.holding(self.rows or (range(count),) * replicas.plan.replicas)
        places = replicas.holding(rows or (range(len(chosen)),) * replicas.plan.replicas)
        shards = replicas.moved(self.shards, held, [chosen[each.start : each.stop] for each in places])
        return self.like((len(chosen), *row_shape), self.sharding, shards, rows)

    def like(
        self, size: Sequence[int], sharding: Sharding, shards: Shards, rows: ReplicaRows
    ) -> "CacheHandle":
        """Return another entry on the same stage."""
        return CacheHandle(
            size, self.element_type, self.device, self.stage, sharding, shards, self.replicas, rows
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CacheHandle({self.whole_shape}, {self.element_type}, stage={self.stage})"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: object, types: object, args: object = (), kwargs: object = None
    ) -> NoReturn:
        raise _unsupported(str(op))

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = function.__name__, kwargs or {}
        if name in _ABOUT_IT or (name == "__get__" and function.__self__.__name__ in _PROPERTIES):
            with torch_private.plain_tensors():
                return function(*args, **kwargs)
        is_cast = any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values()))
        if name == "cpu" or (name == "to" and not is_cast):
            return args[0]
        if name not in _ON_EACH_RANK:
            raise _unsupported(name)
        chosen = _choosing_rows(function, args, kwargs)
        return _on_each_rank(function, args, kwargs) if chosen is None else chosen


@cache
def cache_entry_name(leaf: int) -> str:
    """Return the name under which a graph reads the cache entry that is a call's leaf."""
    return f"state_{leaf}"


def shards_to_read(
    handles: Mapping[str, CacheHandle],
    read: Set[str],
    written: Collection[str],
    rows: ReplicaRows,
    keep: Iterable[object],
) -> dict[tuple[int, str], Tensor]:
    """Return the shards of the cache entries that a call reads, with its `rows`, by rank and name.

    Handles not in `keep` give theirs up. Otherwise the old cache would live beside the new for a whole step.
    """
    rows, kept = _if_divided(rows), set(map(id, keep))
    shards: dict[tuple[int, str], Tensor] = {}
    taken: dict[int, Shards] = {}  # by a handle's id, since one may be in the cache twice
    for name, handle in handles.items():
        if name not in read:
            continue
        if id(handle) not in taken:
            taken[id(handle)] = handle.shards if handle.rows == rows else handle.with_rows(None, rows).shards
            if id(handle) not in kept:  # at once, as its rows may just have been copied
                handle.shards = {}
        for rank, shard in taken[id(handle)].items():
            shards[rank, name] = shard
    for name in handles.keys() - read:
        if id(handles[name]) not in kept:
            handles[name].shards = {}
    if written:
        _give_own_memory(shards, written)
    return shards


def _give_own_memory(shards: dict[tuple[int, str], Tensor], written: Container[str]) -> None:
    """Copy each shard that is to be written in place and is another's too, as equal values of a graph are."""
    holders = Counter(map(id, shards.values()))
    for (rank, name), shard in shards.items():
        if name in written and holders[id(shard)] > 1:
            shards[rank, name] = shard.clone()


def _if_divided(rows: ReplicaRows) -> ReplicaRows:
    return rows if rows and rows[0] != rows[-1] else None


def _unsupported(name: str) -> FxshardError:
    return FxshardError(f"A split cache stays on its ranks, so `{name}` can't be applied to its tensors.")


def _choosing_rows(
    function: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> CacheHandle | None:
    """Return the result of an op if it does nothing but choose rows of an entry that replicas divide."""
    entry, *others = args or (None,)
    if not isinstance(entry, CacheHandle) or entry.rows is None:
        return None
    name, count = function.__name__, entry.whole_shape[0]
    if (settings := _settings_for_rows(name, others, kwargs)) is None:
        return None
    if name == "index_select" and (reordered := _beams_reordered(entry, *settings[1:], **kwargs)) is not None:
        return reordered
    # On the rows' numbers, the same op tells which rows it chooses.
    host_settings, host_kwargs = torch_private.tree_map_only(Tensor, Tensor.cpu, (settings, dict(kwargs)))
    chosen = function(torch.arange(count, device="cpu"), *host_settings, **host_kwargs)
    if chosen.dim() == 0:
        return _on_each_rank(Tensor.select, (entry.with_rows([int(chosen)], None), 0, 0), {})
    if chosen.dim() > 1 or not len(chosen):
        return None
    together = max(len(chosen) // count, 1) if name == "repeat_interleave" else 1
    rows = entry.rows if len(chosen) == count else prompt_rows(entry.replicas.plan, len(chosen), together)
    return entry.with_rows(chosen.tolist(), rows)


def _settings_for_rows(name: str, settings: list[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
    """Return an op's arguments after its tensor, as they apply to a vector, if it works on dim 0 alone."""
    if name == "__getitem__":
        index, *others = settings[0] if isinstance(settings[0], tuple) and settings[0] else settings
        is_flat = isinstance(index, int | slice | list) or (isinstance(index, Tensor) and index.dim() <= 1)
        return [index] if is_flat and not _takes_all(index) and all(map(_takes_all, others)) else None
    if name not in _CHOOSING:
        return None
    dim_position = _CHOOSING[name]
    dim = settings[dim_position] if len(settings) > dim_position else kwargs.get("dim")
    return settings if dim == 0 else None


def _takes_all(index: object) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def _beams_reordered(entry: CacheHandle, index: Tensor, dim: int = 0) -> CacheHandle | None:
    """Reorder rows without reading the index, if this is beam search and each replica has whole prompts."""
    rows, beams = entry.rows or (), entry.replicas.search.beams
    if beams == 1 or index.shape != entry.whole_shape[:1] or any(each.stop % beams for each in rows):
        return None
    shards = {}
    for rank, shard in entry.shards.items():
        own = rows[entry.replicas.dp_rank(rank)]
        shards[rank] = shard.index_select(0, (index[own.start : own.stop] - own.start).to(shard.device))
    return entry.like(entry.whole_shape, entry.sharding, shards, rows)


def _on_each_rank(
    function: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, object]
) -> CacheHandle:
    first, *others = (x for x in torch_private.tree_leaves((args, kwargs)) if isinstance(x, CacheHandle))
    sharding = first.sharding
    if any((other.stage, other.sharding) != (first.stage, sharding) for other in others):
        raise _unsupported(function.__name__)

    def applied(stand_in: Callable[[CacheHandle], Tensor], device: torch.device | str) -> Tensor:
        def real(x: Tensor) -> Tensor:
            return stand_in(x) if isinstance(x, CacheHandle) else x.to(device)

        real_args, real_kwargs = torch_private.tree_map_only(Tensor, real, (args, kwargs))
        return function(*real_args, **real_kwargs)

    def without_data(wider_dim: int | None) -> Tensor:
        def stand_in(x: CacheHandle) -> Tensor:
            size = [n + (dim == wider_dim) for dim, n in enumerate(x.whole_shape)]
            return torch.empty(size, dtype=x.element_type, device="meta")

        return applied(stand_in, "meta")

    def landing(dim: int) -> int | None:
        """Return where a dim lands if it passes through untouched, which making it one wider shows."""
        try:
            wider = without_data(dim)
        except RuntimeError:  # it is joined with a plain tensor's
            return None
        changes = {i: sizes for i, sizes in enumerate(zip(whole.shape, wider.shape)) if len(set(sizes)) > 1}
        width = first.whole_shape[dim]
        return min(changes) if list(changes.values()) == [(width, width + 1)] else None

    def on_rank(rank: int) -> Tensor:
        return applied(lambda x: x.shards[rank], first.shards[rank].device)

    whole = without_data(None)
    if isinstance(sharding, Shard):
        if (sharded_dim := landing(sharding.dim)) is None:
            raise _unsupported(function.__name__)
        sharding = replace(sharding, dim=sharded_dim)
    if any(other.rows != first.rows for other in others) or (first.rows and landing(0) != 0):
        args, kwargs = torch_private.tree_map_only(
            CacheHandle, lambda x: x.with_rows(None, None), (args, kwargs)
        )
        return _on_each_rank(function, args, kwargs)
    shards = {rank: on_rank(rank) for rank in first.shards}
    return CacheHandle(
        whole.shape, whole.dtype, first.device, first.stage, sharding, shards, first.replicas, first.rows
    )
