"""Tells the runtime where a rank's graph passes from one block to the next."""

from typing import Protocol


class BlockListener(Protocol):
    """What offloads the tensors that the blocks save."""

    def enter(self, turn: int, is_offloaded: bool) -> None: ...


def enter_block(listener: BlockListener, turn: int, is_offloaded: bool) -> None:
    """Mark the start of a stage's block, and say whether what it saves is to wait on the host."""
    listener.enter(turn, is_offloaded)
