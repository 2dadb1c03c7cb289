"""Cache entries that stay on their ranks. transformers' cache holds these handles in their place."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.sharding import Shard, Sharding

_ABOUT_IT = {"size", "dim", "numel", "nelement", "is_floating_point", "element_size", "__len__", "__hash__"}
_PROPERTIES = {"shape", "dtype", "device", "ndim", "requires_grad", "is_meta", "is_cuda", "is_cpu", "grad_fn"}
# Reordering beams, cropping and regrouping rows. Each rank does these to its own part.
_LOCAL = {
    "index_select", "__getitem__", "repeat_interleave", "clone", "detach", "contiguous", "unsqueeze",
    "squeeze", "cat", "stack", "narrow", "select",
}  # fmt: skip


class CacheHandle(Tensor):
    stage: int
    placed: Sharding
    parts: dict[int, Tensor]  # of the ranks in this process

    @staticmethod
    def __new__(cls: Any, size: Any, dtype: torch.dtype, device: torch.device, *rest: Any) -> "CacheHandle":
        return torch_private.tensor_without_data(cls, size, None, dtype, device)

    def __init__(
        self, size: Any, dtype: Any, device: Any, stage: int, where: Sharding, parts: dict[int, Tensor]
    ) -> None:
        self.stage, self.placed, self.parts = stage, where, parts
        self.whole_shape, self.element_type = tuple(size), dtype  # read without a dispatch

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CacheHandle({self.whole_shape}, {self.element_type}, stage={self.stage})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _unsupported(str(op))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _ABOUT_IT or (name == "__get__" and function.__self__.__name__ in _PROPERTIES):
            with torch_private.plain_tensors():
                return function(*args, **kwargs)
        if name == "cpu" or (
            name == "to" and not any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
        ):
            return args[0]
        if name not in _LOCAL:
            raise _unsupported(name)
        return _on_each_rank(function, args, kwargs)


def _unsupported(name: str) -> FxshardError:
    return FxshardError(f"A split cache stays on its ranks, so `{name}` can't be applied to its tensors.")


def _on_each_rank(function: Any, args: Any, kwargs: Any) -> CacheHandle:
    first, *others = (x for x in torch_private.tree_leaves((args, kwargs)) if isinstance(x, CacheHandle))
    where = first.placed
    if any((each.stage, each.placed) != (first.stage, where) for each in others):
        raise _unsupported(function.__name__)

    def applied(part: Any, device: Any) -> Tensor:
        given = torch_private.tree_map_only(
            Tensor, lambda x: part(x) if isinstance(x, CacheHandle) else x.to(device), (args, kwargs)
        )
        return function(*given[0], **given[1])

    def hollow(width: int | None) -> Tensor:
        def stand_in(x: CacheHandle) -> Tensor:
            size = [
                width if width and dim == getattr(where, "dim", None) else n
                for dim, n in enumerate(x.whole_shape)
            ]
            return torch.empty(size, dtype=x.element_type, device="meta")

        return applied(stand_in, "meta")

    whole = hollow(None)
    if isinstance(where, Shard):  # the dimension that is cut must pass through untouched
        size = first.whole_shape[where.dim]
        changed = [
            (dim, a, b) for dim, (a, b) in enumerate(zip(whole.shape, hollow(size + 1).shape)) if a != b
        ]
        if [each[1:] for each in changed] != [(size, size + 1)]:
            raise _unsupported(function.__name__)
        where = replace(where, dim=changed[0][0])
    parts = {
        rank: applied(lambda x, rank=rank: x.parts[rank], part.device) for rank, part in first.parts.items()
    }
    return CacheHandle(whole.shape, whole.dtype, first.device, first.stage, where, parts)
