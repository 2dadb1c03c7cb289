"""How one call is divided: its rows among the replicas, and each replica's into microbatches."""

from dataclasses import dataclass
from functools import cached_property

from fxshard.core.batch_rows import divide


@dataclass(frozen=True)
class Division:
    """A replica without rows of its own repeats those of the one before, as all do in an undivided call.

    So do the replicas of a context group after its first.
    """

    rows: tuple[range, ...]  # by `dp_rank`
    microbatches: int = 1  # of each replica, as far as its rows go
    chunks: tuple[range, ...] = ()  # of a prompt's positions; each is a microbatch with all of the rows

    @cached_property
    def working_replicas(self) -> int:
        """How many replicas, or context groups, have rows of their own. They are the first ones."""
        return len(set(self.rows))

    def microbatches_of(self, dp_rank: int) -> list[range]:
        """Return the rows of each of a replica's microbatches."""
        rows = self.rows[dp_rank]
        if self.chunks or self.microbatches == 1:
            return [rows] * max(len(self.chunks), 1)
        return divide(rows, self.microbatches)

    @cached_property
    def most_microbatches(self) -> int:
        return max(len(self.microbatches_of(dp_rank)) for dp_rank in range(len(self.rows)))


def warning_of_coupling(coupling: str) -> str:
    return f"This call's batch is not divided, and may need more memory than planned: {coupling}."
