"""Under torchrun: lays the gradients side by side, and sums them over the replicas as they become complete.

    backward pass    head | block 3 | block 2 | block 1 | embedding |
    sums                  | bucket 0 | bucket 1 | bucket 2          | bucket 3 |

A bucket is one flat tensor, and each `.grad` is a view of it, so a sum copies nothing. Nothing is zeroed
either: a weight's first gradient is copied to its place, and autograd adds the later ones there.

Buckets follow from the graph alone, and each sum starts after the one before. So the replicas make the same
collectives in the same order, whichever gradients their own rows give.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed import ProcessGroup

from fxshard.core import torch_private
from fxshard.cost_model.network import BUCKET_BYTES
from fxshard.runtime.params import changes

GradientMemory = dict[Hashable, Tensor]  # flat tensors, by the bucket that each was last used for

_MEMORY_BY_STORE: weakref.WeakKeyDictionary[object, GradientMemory] = weakref.WeakKeyDictionary()


def memory_of(store: object) -> GradientMemory:
    """Return the buckets that a parameter store's next training step uses again, also after `zero_grad()`."""
    return _MEMORY_BY_STORE.setdefault(store, {})


def release_memory(store: object) -> None:
    """Let each bucket go when its last `.grad` does."""
    _MEMORY_BY_STORE.pop(store, None)


class Summing(NamedTuple):
    """How a weight's gradient is summed in its bucket."""

    group: ProcessGroup | None  # None if it is not
    is_early: bool  # whether that may begin during the backward pass


@dataclass
class _Bucket:
    names: list[str]
    summing: Summing
    flat: Tensor


class GradientBuckets:
    """The gradients of one training step, or of one `backward()`, which reach each weight `passes` times.

    `weights` are on one device, in the order in which the backward pass completes them.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        summing_of: Callable[[str], Summing],
        passes: int,
        memory: GradientMemory,
    ) -> None:
        self._weights, self._passes = weights, passes
        self._places: dict[str, Tensor] = {}  # each gradient's view of its bucket
        self._arrivals: Counter[str] = Counter()
        self._works: list[dist.Work] = []
        layout = {
            (*names, *(weights[name].shape for name in names), weights[names[0]].dtype): (names, summing)
            for names, summing in _cut_into_buckets(weights, summing_of)
        }
        for key in memory.keys() - layout.keys():
            del memory[key]
        self._unstarted: deque[_Bucket] = deque()
        for key, (names, summing) in layout.items():
            memory[key] = self._lay_out(names, memory.pop(key, None))
            self._unstarted.append(_Bucket(names, summing, memory[key]))
        self.summed = {
            name for names, summing in layout.values() if summing.group is not None for name in names
        }
        self._accumulators = {name: get_gradient_edge(weight).node for name, weight in weights.items()}
        # Unlike a tensor's hook, a node's also runs where these rows give the weight no gradient.
        self._hooks = [
            node.register_hook(partial(self._on_arrival, name)) for name, node in self._accumulators.items()
        ]

    def add(self, name: str, gradient: Tensor) -> bool:
        """Add to a weight's `.grad` as autograd would, and return True, if the weight is in a bucket."""
        if name not in self._places:
            return False
        if (earlier := self._weights[name].grad) is None:
            self._weights[name].grad = self._places[name].copy_(gradient)
        else:
            earlier.add_(gradient)
        return True

    def finish(self) -> None:
        """After the last backward pass, start the sums that are left, and wait for all."""
        while self._unstarted:
            self._start(self._unstarted.popleft())
        while self._works:
            self._works.pop().wait()
        self.close()

    def close(self) -> None:
        """Stop following the backward passes. After one that has failed, the gradients stay unfinished."""
        while self._hooks:
            self._hooks.pop().remove()
        self._accumulators.clear()
        self._places.clear()

    def _lay_out(self, names: Sequence[str], flat: Tensor | None) -> Tensor:
        """Return a bucket's flat tensor, with the gradients that are there already in their places."""
        weights = [self._weights[name] for name in names]
        sizes = [weight.numel() for weight in weights]
        if flat is None or not _is_free_to_fill(flat, weights):
            del flat  # which may free it
            flat = torch.empty(sum(sizes), dtype=weights[0].dtype, device=weights[0].device)
        offset = 0
        for name, weight, size in zip(names, weights, sizes):
            grad = weight.grad
            if grad is not None and grad.storage_offset() == offset and _is_view(grad, flat):
                self._places[name] = grad
            else:
                self._places[name] = flat.narrow(0, offset, size).view(weight.shape)
            self._move_in(name)
            offset += size
        return flat

    def _move_in(self, name: str) -> None:
        weight, place = self._weights[name], self._places[name]
        if (grad := weight.grad) is not None and grad is not place:
            grad = grad.detach()
            weight.grad = place.zero_().add_(grad) if grad.is_sparse else place.copy_(grad)

    def _on_arrival(self, name: str, *_: object) -> None:
        self._arrivals[name] += 1
        with changes.only_reading():  # A device has a thread of its own for the backward pass.
            self._move_in(name)
            while self._unstarted and self._is_ready(self._unstarted[0]):
                self._start(self._unstarted.popleft())

    def _is_ready(self, bucket: _Bucket) -> bool:
        is_complete = (self._arrivals[name] == self._passes for name in reversed(bucket.names))
        return bucket.summing.is_early and all(is_complete)

    def _start(self, bucket: _Bucket) -> None:
        for name in bucket.names:
            self._move_in(name)
            if self._weights[name].grad is None:
                self._weights[name].grad = self._places[name].zero_()
            if bucket.summing.is_early:
                self._hooks.append(self._accumulators[name].register_prehook(partial(_refuse_late, name)))
        if bucket.summing.group is not None and bucket.flat.numel():
            self._works.append(dist.all_reduce(bucket.flat, group=bucket.summing.group, async_op=True))


def _refuse_late(name: str, *_: object) -> None:
    raise AssertionError(f"A gradient of {name} has come after its sum over the replicas began.")


def _cut_into_buckets(
    weights: Mapping[str, Tensor], summing_of: Callable[[str], Summing]
) -> Iterator[tuple[list[str], Summing]]:
    """Yield the buckets in the order in which they are complete, with those summed late at the end."""
    buckets: list[tuple[list[str], Summing]] = []
    filling: dict[tuple[Summing, torch.dtype], tuple[list[str], int]] = {}
    for name, weight in weights.items():
        summing = summing_of(name)
        names, nbytes = filling.get((summing, weight.dtype), ([], 0))
        if not names or nbytes + weight.nbytes > BUCKET_BYTES:
            names, nbytes = [], 0
            buckets.append((names, summing))
        names.append(name)
        filling[summing, weight.dtype] = names, nbytes + weight.nbytes
    position = {name: index for index, name in enumerate(weights)}
    yield from sorted(buckets, key=lambda bucket: (not bucket[1].is_early, position[bucket[0][-1]]))


def _is_view(grad: Tensor, flat: Tensor) -> bool:
    return not grad.is_sparse and torch_private.share_storage(grad, flat) and grad.is_contiguous()


def _is_free_to_fill(flat: Tensor, weights: Sequence[Tensor]) -> bool:
    """Return False if a new gradient might be written over an old one that the caller has kept."""
    in_place = sum(weight.grad is not None and _is_view(weight.grad, flat) for weight in weights)
    return in_place == len(weights) or torch_private.other_tensors_sharing(flat) == in_place
