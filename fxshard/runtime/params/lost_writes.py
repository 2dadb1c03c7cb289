"""Notices writes to the tensors of a state dict, which would change the weights of a plain model."""

from collections import deque
from collections.abc import Callable, Iterable

from torch import Tensor

from fxshard.core import torch_private

STATE_DICTS_WATCHED = 4  # the latest ones


class LostWrites:
    """A split model's state dict holds copies. This watches their version counters, and keeps no memory."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._watched: deque[list[tuple[Tensor, int]]] = deque(maxlen=STATE_DICTS_WATCHED)

    def watch(self, copies: Iterable[object]) -> None:
        self.check()
        witnesses = [torch_private.witness_of_writes(x) for x in copies if isinstance(x, Tensor)]
        self._watched.append([(witness, torch_private.writes_to(witness)) for witness in witnesses])

    def check(self) -> None:
        if any(
            torch_private.writes_to(witness) != writes for state in self._watched for witness, writes in state
        ):
            self._warn(
                "A tensor from state_dict() was written in place. It is a copy, so the model has not "
                "changed. Write to parameters(), or call load_state_dict()."
            )

    def forget(self) -> None:
        """Stop watching, since a state dict was loaded and the writes were probably meant for that."""
        self._watched.clear()
