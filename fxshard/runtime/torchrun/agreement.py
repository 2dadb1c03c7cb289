"""Makes sure that the ranks have one model, and make one call with the same values."""

import warnings
import zlib
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.ranges import Ranges, Span
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.whole_values import read_whole, with_whole_values
from fxshard.frontend.trace.python_state import Snapshot, dotted
from fxshard.runtime.torchrun.peers import SAME_CALLS
from fxshard.runtime.world import World

# A weight's name, ranges of it, its experts if it is cut twice, and ranges of its bytes if it is encoded.
Part = tuple[str, Ranges, Span | None, Ranges]


def checksum(values: Iterable[object]) -> int:
    """Return a checksum of every element of some tensors, and of the numbers and text among them."""
    total = 0
    for value in values:
        if isinstance(value, Tensor):
            dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = dense.flatten().as_strided((dense.numel(),), (1,)).view(torch.uint8)
            total = zlib.crc32(data.numpy().data, total)
        else:
            total = zlib.crc32(repr(value).encode(), total)
    return total


def agree_on(world: World, subject: str, value: str, hint: str) -> None:
    """Raise on all ranks unless all have the same text."""
    agree_on_facts(world, {subject: value}, hint)


def agree_on_facts(world: World, facts: Mapping[str, str], hint: str = SAME_CALLS, seed: int = 0) -> int:
    """Raise on all ranks unless all have the same text for each subject. Return rank 0's seed."""
    return largest_of(world, facts, 0 if world.rank else seed, hint)


def largest_of(world: World, facts: Mapping[str, str], number: int, hint: str = SAME_CALLS) -> int:
    """Return the largest number that any rank gives, or raise on all unless they have the same facts."""
    return number if world.peers is None else world.peers.meet(facts, number, hint)


def with_first_ranks_values(source: Source, world: World) -> Source:
    """Return the model with rank 0's weights and buffers, as DDP would give it.

    Ranks that build a model without a common seed get different ones, of which each would keep a slice.
    """
    meta_model = source.meta_model
    items = Snapshot(meta_model, through_code=False).items
    tensors = {dotted(at): x for at, x in items.items() if isinstance(x, Tensor) and not x.is_meta}
    # No rank reads a checkpoint's weights whole. Their copies are compared once they are loaded.
    weights = [] if source.loadable else [name for name, _ in meta_model.named_parameters()]
    signatures: dict[str, tuple[torch.Size | None, torch.dtype | None, int]] = {
        name: (x.shape, x.dtype, checksum([x])) for name, x in tensors.items()
    }
    signatures |= {name: (None, None, checksum([read_whole(source, name)])) for name in weights}
    first, *others = world.from_all(signatures)
    differing = [name for name in first if any(other.get(name) != first[name] for other in others)]
    received: dict[str, Tensor] = {}
    for name in differing:
        if any(other.get(name, ())[:2] != first[name][:2] for other in others):
            raise FxshardError(f"The ranks disagree on the shape of {name}. Give every rank the same model.")
        value = read_whole(source, name) if name in weights else tensors[name].detach().contiguous()
        dist.broadcast(value, 0, world.control)
        if name not in weights:
            tensors[name].data = value
        elif signatures[name] != first[name]:
            received[name] = value
    if differing:
        message = f"The ranks built different models, as in {differing[0]}. All take rank 0's values."
        warnings.warn(message, FxshardWarning, stacklevel=2)
    return with_whole_values(source, received)


def agree_on_copies(world: World, shards: Mapping[Part, Tensor], hint: str) -> None:
    """Check that the ranks which hold the same part of a weight have the same values."""
    holders: dict[Part, tuple[int, int]] = {}
    for rank, sums in enumerate(world.from_all({key: checksum([shard]) for key, shard in shards.items()})):
        for key, total in sums.items():
            first, expected = holders.setdefault(key, (rank, total))
            if total != expected:
                raise FxshardError(f"Rank {rank} and rank {first} disagree on the values of {key[0]}. {hint}")
