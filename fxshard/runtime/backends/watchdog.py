"""Under torchrun: notices ranks that fail or vanish, and ends the job with the cause."""

import atexit
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from fxshard.core.errors import FxshardError
from fxshard.core.torch_private import default_store
from fxshard.runtime.world import World

BEAT_S = 1.0
SILENCE_S = 15.0  # after which a rank counts as dead, unless its process answers
ANSWER_S = 3.0


class Watchdog:
    """A rank that waits on NCCL never learns that its peer is gone, so ranks watch each other.

    A rank's heartbeat comes from a Python thread, which a long call into C holds up. So each rank also has
    a store of its own, whose server needs no interpreter, and a silent rank is asked there.
    """

    def __init__(self, world: World) -> None:
        assert world.rank is not None
        self.rank, self.watched = world.rank, (world.rank + 1) % world.size
        self._store = dist.PrefixStore(
            world.from_all(f"fxshard-{time.time_ns()}")[0], default_store().clone()
        )
        self._server = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        self._addresses = world.from_all((socket.gethostname(), self._server.port))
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
            if (dead := next((rank for rank in silent if not self._answers(rank)), None)) is not None:
                self._post(f"rank {dead} has died.")
                return f"rank {dead} has died."
        return "another rank has died, or its machine is out of reach."

    def _answers(self, rank: int) -> bool:
        """Return whether a rank's process runs, whatever its interpreter is doing."""
        host, port = self._addresses[rank]
        host = "localhost" if host == socket.gethostname() else host
        answered = threading.Event()

        def ask() -> None:
            with suppress(RuntimeError, OSError):
                socket.create_connection((host, port), ANSWER_S).close()  # torch would log each retry
                dist.TCPStore(host, port, timeout=timedelta(seconds=ANSWER_S)).add("asked", 1)
                answered.set()

        # A stopped process still takes the connection, and then torch waits without a limit.
        threading.Thread(target=ask, daemon=True).start()
        return answered.wait(ANSWER_S)

    def check(self) -> str | None:
        """Why the job can't go on, if this rank is stuck in a call."""
        self._store.add(f"beat-{self.rank}", 1)
        beats, now = self._store.add(f"beat-{self.watched}", 0), time.monotonic()
        if beats != self._heard[0] or not self._inside:
            self._heard = beats, now
        if now - self._heard[1] > SILENCE_S:
            # This rank's own interpreter may be what was held up, so a second question follows.
            if self._answers(self.watched) or self._answers(self.watched):
                self._heard = beats, now
            else:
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
