"""Shards of whole tensors, written and read through torch.distributed.checkpoint."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from fxshard.core.errors import FxshardError
from fxshard.core.ranges import Ranges, Span, common, merged, without


@dataclass(frozen=True)
class Extent:
    """Where a shard lies in a stored tensor."""

    key: str
    shape: tuple[int, ...]  # whole
    dim: int | None = None
    ranges: Ranges = ()
    experts: Span | None = None  # it has only these of dim 0, if `dim` is another


StoredShard = tuple[Extent, Tensor]  # the tensor holds the extent's ranges side by side


@dataclass(frozen=True)
class _Chunk:
    key: str
    shape: tuple[int, ...]  # whole
    offset: torch.Size
    view: Tensor

    @property
    def box(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(self.offset, self.view.shape)


def assign_writers(extents: list[list[Extent]]) -> list[list[Extent | None]]:
    """Return what a rank writes of each of its extents, so that every element is written once."""
    holders: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for rank, rank_extents in enumerate(extents):
        for position, extent in enumerate(rank_extents):
            holders[extent.key].append((rank, position))
    shares: list[list[Extent | None]] = [[None] * len(rank_extents) for rank_extents in extents]
    for places in holders.values():
        for (rank, position), share in zip(places, _cover([extents[r][p] for r, p in places])):
            shares[rank][position] = share
    return shares


def write_shards(
    path: Path, shards: list[StoredShard], shares: list[Extent | None], group: ProcessGroup | None
) -> None:
    chunks = [chunk for shard, share in zip(shards, shares) if share for chunk in _chunks(shard, share)]
    with _plain_errors():
        # Copying ahead takes a stream of torch's default accelerator, wherever the tensors are.
        writer = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)
        dcp.save(
            {}, storage_writer=writer, planner=_Saver(chunks), process_group=group, no_dist=group is None
        )


def read_shards(path: Path, shards: list[StoredShard]) -> None:
    """Fill the tensors in place. Each process reads for itself."""
    chunks = [chunk for shard in shards for chunk in _chunks(shard, shard[0])]
    with _plain_errors(), torch.no_grad():
        dcp.load({}, storage_reader=dcp.FileSystemReader(path), planner=_Loader(chunks), no_dist=True)


def check_shards(path: Path, shards: list[StoredShard], read: bool) -> None:
    """Raise what `read_shards` would, and change nothing. Without `read`, only the index is consulted."""
    chunks = [chunk for shard in shards for chunk in _chunks(shard, shard[0])]
    with _plain_errors(), torch.no_grad():
        dcp.load({}, storage_reader=dcp.FileSystemReader(path), planner=_Trial(chunks, read), no_dist=True)


def _cover(extents: list[Extent]) -> list[Extent | None]:
    """Return disjoint extents that fill one tensor. The earlier holders take what they can."""
    key, shape = extents[0].key, extents[0].shape
    for dim in dict.fromkeys(extent.dim for extent in extents):
        if dim is None or math.prod(shape) == 0:
            first = next(i for i, extent in enumerate(extents) if extent.dim == dim)
            return [extent if i == first else None for i, extent in enumerate(extents)]
        # What is still to be written, for each run of experts.
        free: dict[Span | None, Ranges] = {x.experts: ((0, shape[dim]),) for x in extents if x.dim == dim}
        shares: list[Extent | None] = []
        for extent in extents:
            taken = common(free[extent.experts], extent.ranges) if extent.dim == dim else ()
            if taken:
                free[extent.experts] = without(free[extent.experts], taken)
            shares.append(replace(extent, ranges=taken) if taken else None)
        filled = merged(experts or (0, shape[0]) for experts, rest in free.items() if not rest)
        if filled == ((0, shape[0]),):
            return shares
    raise FxshardError(f"No process holds some of {key}. Save on every rank, each with its optimizer.")


def _chunks(shard: StoredShard, wanted: Extent) -> Iterator[_Chunk]:
    extent, tensor = shard[0], shard[1].detach()
    offset = [0] * len(extent.shape)
    if tensor.numel() == 0:
        return
    if extent.dim is None:
        yield _Chunk(extent.key, extent.shape, torch.Size(offset), tensor)
        return
    if extent.experts is not None:
        offset[0], _ = extent.experts
    position = 0
    for start, stop in extent.ranges:
        for first, end in common(((start, stop),), wanted.ranges):
            offset[extent.dim] = first
            view = tensor.narrow(extent.dim, position + first - start, end - first)
            yield _Chunk(extent.key, extent.shape, torch.Size(offset), view)
        position += stop - start


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, chunks: list[_Chunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self.chunks = {(chunk.key, chunk.offset): chunk for chunk in chunks}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for chunk in self.chunks.values():
            data = TensorWriteData(chunk.box, TensorProperties(chunk.view.dtype), torch.Size(chunk.shape))
            items.append(
                dcp.WriteItem(MetadataIndex(chunk.key, chunk.offset), WriteItemType.SHARD, tensor_data=data)
            )
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.chunks[index.fqn, torch.Size(index.offset or ())].view


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, chunks: list[_Chunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self.chunks: dict[str, list[_Chunk]] = defaultdict(list)
        for chunk in chunks:
            self.chunks[chunk.key].append(chunk)

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, chunks in self.chunks.items():
            stored = self.metadata.state_dict_metadata.get(key)
            if not isinstance(stored, dcp.TensorStorageMetadata) or tuple(stored.size) != chunks[0].shape:
                raise ValueError(f"it holds no {key} of the shape {chunks[0].shape}")
            reads = create_read_items_for_chunk_list(key, stored, [chunk.box for chunk in chunks])
            if sum(item.lengths.numel() for item in reads) != sum(chunk.view.numel() for chunk in chunks):
                raise ValueError(f"it lacks some of {key}")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.chunks[index.fqn][index.index or 0].view


class _Trial(_Loader):
    """Reads each stored chunk into memory that is dropped at once."""

    def __init__(self, chunks: list[_Chunk], read: bool) -> None:
        super().__init__(chunks)
        self.read = read

    def create_local_plan(self) -> dcp.LoadPlan:
        plan = super().create_local_plan()
        return plan if self.read else dcp.LoadPlan([])

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        return torch.empty(
            read_item.lengths, dtype=self.lookup_tensor(read_item.dest_index).dtype, device="cpu"
        )


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps the ranks' failures in an error that `except Exception` doesn't catch."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(str(cause) or type(cause).__name__) from error
