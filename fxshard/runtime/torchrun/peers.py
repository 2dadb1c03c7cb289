"""This process's connections to the other ranks. They are made once, and all its split models share them."""

import hashlib
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError, first_line
from fxshard.runtime.torchrun import environment
from fxshard.runtime.torchrun.heartbeat import Heartbeat
from fxshard.runtime.torchrun.watchdog import Watchdog

T = TypeVar("T")
THE_CALL = "the call"  # the subject of the fact that names it
SAME_CALLS = "Every rank makes the same calls with the same global batch; the model divides it."
_MEETING_TAG = 1  # which keeps a meeting's messages apart from the tensors of a save

_peers_by_default_group: "weakref.WeakKeyDictionary[ProcessGroup, Peers]" = weakref.WeakKeyDictionary()


class Peers:
    """The control group, the watchdog, and the process groups that plans have asked for."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        silence_seconds = environment.silence_seconds()
        self._groups: dict[tuple[str, tuple[int, ...], bool], ProcessGroup | None] = {}
        self._default_groups_timeout = torch_private.default_group_timeout()
        self.timeout = environment.timeout() or self._default_groups_timeout
        # NCCL's own limit is a third of gloo's, and is nobody's choice.
        is_chosen = self.timeout != dist.constants.default_pg_nccl_timeout or environment.timeout()
        with environment.gloo_defaults():
            # For what is small or on the CPU. It is apart from the default group, which is the user's.
            self.control = dist.new_group(backend="gloo", timeout=self.timeout if is_chosen else None)
        (start_time,) = self._largest([time.time_ns()])  # a restarted job may find its old keys in the store
        store = dist.PrefixStore(f"fxshard-{start_time}", torch_private.default_store().clone())
        self.watchdog = Watchdog(store, Heartbeat(store, self.rank, self.size), self.size, silence_seconds)
        self.watchdog.start()

    def meet(self, facts: Mapping[str, str], number: int = 0, hint: str = SAME_CALLS) -> int:
        """Wait for all ranks, and return the largest number given, or raise on all unless their facts agree.

        Ranks that agree exchange only a digest. All theirs are equal if the largest is also the smallest.
        """
        digest = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())
        with self.watchdog.call():
            with self.watchdog.meeting(_call_of(facts)):
                largest_digest, negated_smallest, largest = self._largest([digest, -digest, number])
            if largest_digest != -negated_smallest:
                raise FxshardError(_disagreement(self.from_all(dict(facts)), hint))
        return largest

    def _largest(self, numbers: Sequence[int]) -> list[int]:
        """Each rank passes what it knows to the ranks at distances of 1, 2, 4, ..., and so hears from all.

        That takes log2(size) steps, where gloo's all-gather and all-reduce go round a ring of all ranks.
        """
        known = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        heard, distance = torch.empty_like(known), 1
        while distance < self.size:
            receiving = self.control.recv([heard], (self.rank - distance) % self.size, _MEETING_TAG)
            sending = self.control.send([known], (self.rank + distance) % self.size, _MEETING_TAG)
            receiving.wait()
            sending.wait()
            known, distance = torch.maximum(known, heard), 2 * distance
        return known.tolist()

    def from_all(self, value: T) -> list[T]:
        """Return every rank's value of a picklable object. This goes round a ring of all ranks."""
        values = [value] * self.size
        with self.watchdog.call():
            dist.all_gather_object(values, value, group=self.control)
        return values

    def group(self, ranks: Iterable[int], device_type: str, is_twin: bool = False) -> ProcessGroup | None:
        """Return the group of some ranks, or None if this rank is not among them. Every rank must ask.

        One set of ranks gets one group, whatever it is used for, since each takes memory on the devices. Its
        twin is a second group of the same ranks, with connections of its own.
        """
        members, backend = tuple(sorted(ranks)), backend_for(device_type)
        if len(members) == self.size and not is_twin and self._default_group_serves(device_type):
            return dist.group.WORLD
        if (key := (device_type, members, is_twin)) not in self._groups:
            name = _with_gloo_for_the_cpu(device_type) if backend == dist.Backend.GLOO else backend
            with environment.gloo_defaults():
                group = dist.new_group(list(members), self.timeout, name)
            self._groups[key] = group if self.rank in members else None
        return self._groups[key]

    def _default_group_serves(self, device_type: str) -> bool:
        has_backend = f"{device_type}:{backend_for(device_type)}" in dist.get_backend_config().split(",")
        return has_backend and self.timeout == self._default_groups_timeout


def _call_of(facts: Mapping[str, str]) -> str:
    return facts.get(THE_CALL) or f"the check of {next(iter(facts))}"


def _disagreement(facts_by_rank: Sequence[Mapping[str, str]], hint: str) -> str:
    first = facts_by_rank[0]
    for rank, facts in enumerate(facts_by_rank):
        if facts.keys() != first.keys() or _call_of(facts) != _call_of(first):
            return (
                f"Rank {rank} and rank 0 are in different calls. The one has come to {_call_of(facts)}; "
                f"the other to {_call_of(first)}. {SAME_CALLS}"
            )
    rank, subject = next(
        (rank, subject)
        for subject in first
        for rank, facts in enumerate(facts_by_rank)
        if facts[subject] != first[subject]
    )
    theirs, ours = facts_by_rank[rank][subject], first[subject]
    return f"Rank {rank} and rank 0 disagree on {subject}: {theirs} against {ours}. {hint}"


def backend_for(device_type: str) -> str:
    """Return the backend that torch has registered for a type of device, or else gloo."""
    return dist.Backend.default_device_backend_map.get(device_type, dist.Backend.GLOO)


def _with_gloo_for_the_cpu(device_type: str) -> str:
    return "gloo" if device_type == "cpu" else f"cpu:gloo,{device_type}:{backend_for(device_type)}"


def connect(device_type: str) -> Peers:
    """Return this process's peers. The first call joins the job's process group, unless the script has."""
    try:
        if not dist.is_initialized():
            rank, size = environment.rank_and_size()
            backends = _with_gloo_for_the_cpu(device_type)
            with environment.gloo_defaults():
                dist.init_process_group(backends, timeout=environment.timeout(), world_size=size, rank=rank)
        assert dist.group.WORLD is not None
        if dist.group.WORLD not in _peers_by_default_group:
            _peers_by_default_group[dist.group.WORLD] = Peers()
    except (RuntimeError, ValueError) as error:
        raise FxshardError(
            f"This rank can't reach the others: {first_line(error)} The ranks meet at MASTER_ADDR and "
            "MASTER_PORT, and then talk over gloo, on GPUs too. Set GLOO_SOCKET_IFNAME to a network "
            "interface that all machines share, such as eth0."
        ) from error
    return _peers_by_default_group[dist.group.WORLD]
