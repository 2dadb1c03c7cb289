"""Under torchrun: tells which working copies of divided weights still equal their owners.

A rank sees only its own piece change. So before a call the ranks pool what they have seen, and if any piece
may have changed, each copy is gathered anew when a graph next fetches it.
"""

from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fxshard.runtime.params import changes

# For each working copy that is current: the version of this rank's piece that it was gathered from.
_VERSIONS = WeakTensorKeyDictionary()


def is_current(working: Tensor) -> bool:
    """Return whether a working copy needs no gathering. All replicas find the same."""
    return working in _VERSIONS


def note_filled(working: Tensor, owner: nn.Parameter) -> None:
    if working.is_cpu:  # NumPy can write to its owner unseen, so it has no version
        _VERSIONS[working] = None
        return
    changes.watch(owner)
    _VERSIONS[working] = changes.version_of(owner)


def drop_outdated(copies: Iterable[tuple[Tensor, nn.Parameter]], on_any_rank: Callable[[bool], bool]) -> None:
    """Count no working copy as current, if the owner that any rank has for one of them may have changed."""
    current = [(working, owner) for working, owner in copies if is_current(working)]
    has_changed = any(
        _VERSIONS[working] is None or _VERSIONS[working] != changes.version_of(owner)
        for working, owner in current
    )
    if on_any_rank(has_changed):
        for working, _ in current:
            del _VERSIONS[working]
