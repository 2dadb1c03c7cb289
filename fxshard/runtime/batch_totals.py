"""The sums over a whole batch that each of its microbatches needs, such as the experts' counts of tokens."""

from collections.abc import Callable

from torch import Tensor


class BatchTotals:
    """Those of one call, for the ranks of one stage and `tp_rank` in this process.

    `over_processes` adds the sums of the replicas that other processes run.
    """

    def __init__(self, over_processes: Callable[[Tensor], Tensor]) -> None:
        self._over_processes = over_processes
        self._sums: dict[int, Tensor] = {}  # of the first pass, by the number of the node
        self._totals: dict[int, Tensor] = {}

    def add(self, number: int, summand: Tensor) -> Tensor:
        """In the first pass, count a microbatch's summand. What follows from the result is not used."""
        before = self._sums.get(number)
        self._sums[number] = summand if before is None else before + summand.to(before.device)
        return summand

    def total(self, number: int, summand: Tensor) -> Tensor:
        """Return the whole batch's sum. Without a first pass, this summand is the process's only one."""
        if number not in self._totals:
            self._totals[number] = self._over_processes(self._sums.pop(number, summand))
        return self._totals[number].to(summand.device)
