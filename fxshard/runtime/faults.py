"""Under torchrun: notices ranks that disagree, fail or vanish, and ends the job with the cause."""

import atexit
import os
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from fxshard.core.errors import FxshardError
from fxshard.core.private import default_store
from fxshard.runtime.world import World

BEAT_S = 1.0
SILENCE_S = 15.0  # after which a rank counts as dead
_SAMPLED_ELEMENTS = 2**16


def checksum(values: Sequence[Any], floats: bool) -> int:
    total = 0
    for x in values:
        if isinstance(x, torch.Tensor) and (floats or not x.is_floating_point()):
            sample = x.detach().flatten()[:: x.numel() // _SAMPLED_ELEMENTS + 1]
            total = zlib.crc32(
                sample.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data,
                total,
            )
    return total


def agree_on(world: World, subject: str, value: str, hint: str) -> None:
    values = world.from_all(value)
    if other := next((rank for rank, each in enumerate(values) if each != values[0]), None):
        raise FxshardError(
            f"Rank {other} and rank 0 disagree on {subject}: {values[other]} against {values[0]}. {hint}"
        )


def agree_on_call(world: World, call: str, content: int, seed: int) -> int:
    """Checks that all ranks make one call, before any of them waits for a tensor. Returns rank 0's seed."""
    mine = torch.tensor([zlib.crc32(call.encode()), content, seed])
    theirs = [torch.empty_like(mine) for _ in range(world.size)]
    dist.all_gather(theirs, mine, group=world.control)
    calls, contents, seeds = zip(*(each.tolist() for each in theirs))
    hint = "Every rank makes the same calls with the same global batch; the model divides it."
    if len(set(calls)) > 1:
        agree_on(world, "the call or the batch's shape", call, hint)
    if len(set(contents)) > 1:
        agree_on(world, "the batch's values", f"checksum {content:08x}", hint)
    return seeds[0]


class Watchdog:
    """A rank that waits on NCCL never learns that its peer is gone, so ranks watch each other."""

    def __init__(self, world: World) -> None:
        assert world.rank is not None
        self.rank, self.watched = world.rank, (world.rank + 1) % world.size
        self._store = dist.PrefixStore(
            world.from_all(f"fxshard-{time.time_ns()}")[0], default_store().clone()
        )
        self._calls = 0
        self._inside = False
        self._heard = (-1, time.monotonic())
        self._blamed: int | None = None
        stop = threading.Event()
        thread = threading.Thread(target=_beat, args=(weakref.ref(self), stop), daemon=True)
        thread.start()
        # A thread that is inside torch while Python shuts down aborts the process.
        atexit.register(thread.join, 5 * BEAT_S)
        atexit.register(stop.set)

    @contextmanager
    def collective_call(self) -> Iterator[None]:
        self._calls += 1
        self._inside = True
        try:
            yield
        except Exception as error:
            lost = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
            if lost:
                raise FxshardError(
                    f"Rank {self.rank} lost its connection: {self._cause_of_loss()}"
                ) from error
            with suppress(RuntimeError):
                self._post(f"rank {self.rank} raised {type(error).__name__}: {error}")
            raise
        finally:
            self._inside = False

    def _post(self, cause: str) -> None:
        self._store.compare_set(f"fault-{self._calls}", "", cause)

    def _posted(self) -> str | None:
        key = f"fault-{self._calls}"
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _cause_of_loss(self) -> str:
        with suppress(RuntimeError):
            size = dist.get_world_size()
            before = [self._store.add(f"beat-{rank}", 0) for rank in range(size)]
            for _ in range(3):
                if cause := self._posted():
                    return cause
                time.sleep(BEAT_S)
            silent = [rank for rank in range(size) if self._store.add(f"beat-{rank}", 0) == before[rank]]
            if silent:
                self._post(f"rank {silent[0]} has died.")
                return f"rank {silent[0]} has died."
        return "another rank has died, or its machine is out of reach."

    def check(self) -> str | None:
        """Why the job can't go on, if this rank is stuck in a call."""
        self._store.add(f"beat-{self.rank}", 1)
        beats, now = self._store.add(f"beat-{self.watched}", 0), time.monotonic()
        if beats != self._heard[0] or not self._inside:
            self._heard = beats, now
        if now - self._heard[1] > SILENCE_S:
            self._post(f"rank {self.watched} has not answered for {SILENCE_S:.0f} seconds.")
        cause = self._posted() if self._inside else None
        # Where all ranks meet one error, each gets a moment to raise it for itself.
        again, self._blamed = self._blamed == self._calls, self._calls if cause else None
        return cause if again else None


def _beat(reference: "weakref.ref[Watchdog]", stop: threading.Event) -> None:
    while not stop.is_set() and (watchdog := reference()) is not None:
        try:
            cause = watchdog.check()
        except RuntimeError:
            if not watchdog._inside:
                return
            cause = "the machine that started the job is out of reach."
        if cause:
            print(f"fxshard: rank {watchdog.rank} stops, because {cause}", file=sys.stderr, flush=True)
            os._exit(1)  # the main thread is in a collective, which no exception can interrupt
        del watchdog
        stop.wait(BEAT_S)
