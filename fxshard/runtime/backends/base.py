"""What the engine and the interpreter ask of a backend. There are two: one process, and torch.distributed."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxshard.core.ops.dispatch import Exchange
from fxshard.core.ops.fetching import Fetcher, Supply
from fxshard.core.plan import Plan
from fxshard.core.schedule import Instruction, Receive, Send, Stream
from fxshard.frontend.load.source import Source
from fxshard.runtime.effects import DeviceConstants
from fxshard.runtime.job import Job
from fxshard.runtime.params.store import ParameterStore
from fxshard.runtime.program_cache import CompiledCall
from fxshard.runtime.world import World

ByRank = list[list[Tensor]]  # some tensors for each of the ranks that run a stage's function
StreamMaker = Callable[[int, int, int], Stream]  # from the stage, and the counts of stages and microbatches
# It returns the graph's results: tensors for the whole batch, or a cache entry's shards by rank.
Runner = Callable[[Job], list[Any]]


class Transport(ABC):
    """Moves tensors for an interpreter. Without gradients it must keep nothing from one job to the next."""

    job: Job  # the one that is running, which `Interpreter.run_as` sets
    dp_ranks: Sequence[int]  # the replicas that this process runs; of those that run together, the first
    tensor_group: torch.distributed.ProcessGroup | None = None
    context_group: torch.distributed.ProcessGroup | None = None
    loss_gradient = 1.0  # which is 1 / dp where every replica runs the whole batch

    @abstractmethod
    def instructions(self, make_stream: StreamMaker) -> Iterable[tuple[int, Instruction]]:
        """Return what this process runs, in order, each instruction with its `dp_rank`."""

    @abstractmethod
    def weight(self, rank: int, name: str) -> Tensor:
        """Return the tensor that a rank's graph takes as a weight."""

    @abstractmethod
    def supply(self, rank: int) -> Supply:
        """Return what brings a rank the weights that are not plain."""

    @abstractmethod
    def exchange(self, rank: int) -> Exchange:
        """Return what takes a rank's rows to the replicas that own their experts."""

    def sum_over_processes(self, x: Tensor) -> Tensor:
        """Return a tensor's sum with those of the same rank in the replicas that other processes run."""
        return x

    def align_fetches(self, microbatch: int, fetchers: Iterable[Fetcher]) -> None:
        """After a stage's forward pass, see to it that the replicas' backward passes gather alike."""
        return

    @abstractmethod
    def replicate_input(self, x: Tensor, ranks: Sequence[int]) -> Sequence[Tensor]:
        """Return one of the caller's tensors on the device of each of a tensor group's ranks."""

    @abstractmethod
    def replicated_result(self, copies: Sequence[Tensor]) -> Tensor:
        """Return one tensor for the caller, given the copies that a tensor group's ranks have of it."""

    @abstractmethod
    def send(self, dp_rank: int, transfer: Send, nodes: Sequence[Node], tensors: ByRank) -> None:
        """Post the values of some nodes, or their gradients. The nodes are those of the later stage."""

    @abstractmethod
    def receive(self, dp_rank: int, transfer: Receive, nodes: Sequence[Node]) -> ByRank:
        """Return lists that hold the values of some nodes once their batch has been waited for."""

    @abstractmethod
    def start(self, dp_rank: int, stage: int) -> None:
        """Start the transfers that were posted, if there are any, as one batch."""

    @abstractmethod
    def wait(self, dp_rank: int, stage: int, pending: int = 0) -> None:
        """Start those that were posted, and finish all batches but the last `pending` ones."""

    @abstractmethod
    def reduce_gradients(self, dp_rank: int, stage: int) -> None: ...

    @abstractmethod
    def gather_results(self, local_results: dict[int, Any]) -> list[Any]:
        """Return all results for the whole batch, given those of this process's stages for its rows."""


class Backend(ABC):
    """The ranks that this process runs. Copies of a model share their backend."""

    tp_ranks: Sequence[int]
    is_distributed: bool

    def __init__(self, plan: Plan, world: World, devices: dict[int, torch.device]) -> None:
        self.plan, self.world, self.devices = plan, world, devices
        self.working_devices = {
            rank: device for rank, device in devices.items() if rank not in plan.idle_ranks
        }
        self.device = next(iter((self.working_devices or devices).values()))  # where results are returned
        kinds = [
            kind
            for process_kinds in world.from_all(list(map(_kind_of, devices.values())))
            for kind in process_kinds
        ]
        groups = (
            group for mesh in plan.pipeline.meshes for group in map(mesh.tensor_group, range(mesh.replicas))
        )
        self.mixes_devices_in_a_group = any(len({kinds[rank] for rank in group}) > 1 for group in groups)

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for anything in which a rank may wait for the others."""
        return contextlib.nullcontext()

    @property
    def replica_group(self) -> torch.distributed.ProcessGroup | None:
        """The ranks in the other processes that have this one's place in their replicas, if there are any."""
        return None

    @property
    def has_replicas_in_step(self) -> bool:
        """Whether the replicas make collectives together in every microbatch."""
        return False

    @property
    def gathers_working_copies(self) -> bool:
        """Whether some working copies come from other processes, so that all must agree to refresh them."""
        return False

    def with_plan(self, plan: Plan) -> Self:
        """Return a backend on the same ranks, for a plan that differs only in its weights."""
        backend = copy.copy(self)
        backend.plan = plan
        return backend

    def on_any_rank(self, subject: str, flag: bool) -> bool:
        """Return whether any process has the flag. All must ask, with the same subject."""
        return flag

    def first_ranks(self, x: Tensor) -> Tensor:
        """Return the first process's values of a tensor that each has made."""
        return x

    def pool_requires_grad(self, store: ParameterStore, known: frozenset[str]) -> frozenset[str]:
        """Return the weights that require grad in any process, given those that a store knows of. Tell it."""
        return known

    def gather(self, store: ParameterStore, name: str, data_of: Callable[[nn.Parameter], Tensor]) -> Tensor:
        """Return a weight's data, put together on the device where results are returned."""
        whole = torch.empty(self.plan.weights[name].shape, dtype=store.dtypes[name], device=self.device)
        store.write_whole(name, whole, data_of)
        return whole

    @abstractmethod
    def load_parameters(self, source: Source) -> ParameterStore: ...

    @abstractmethod
    def agree_on_call(
        self, compiled: CompiledCall, store: ParameterStore, seed: int, generating: bool
    ) -> int:
        """Refuse a call that the ranks can't run together, and return the seed that they all use."""

    @abstractmethod
    def runner(self, job: Job, store: ParameterStore, constants: DeviceConstants) -> Runner:
        """Return what runs a job. It holds the store's present tensors.

        Without gradients it also runs later jobs that have the same program and division.
        """

    @abstractmethod
    def clip_grad_norm_(
        self, store: ParameterStore, parameters: list[nn.Parameter], max_norm: float, norm_type: float
    ) -> Tensor: ...

    @abstractmethod
    def whole_tensor(
        self, store: ParameterStore, name: str, data_of: Callable[[nn.Parameter], Tensor], everywhere: bool
    ) -> Tensor | None:
        """Return a weight's data, put together on the CPU. Unless `everywhere`, only rank 0 gets it."""


def _kind_of(device: torch.device) -> str:
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_name(device) if is_gpu else device.type
