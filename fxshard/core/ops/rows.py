"""What a microbatch needs to take its rows of labels and indices that are given for the whole batch."""

from collections.abc import Callable

import torch
from torch import Tensor


def label_weight(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return what a cross-entropy's mean divides by."""
    counted = target != ignore_index
    return counted.sum() if weight is None else (weight[target * counted] * counted).sum()


def nearest_row(index: Tensor, start: int, rows: int, all_rows: int) -> Tensor:
    """Turn indices into a batch into indices into some of its rows. `among_rows` tells which are right."""
    # An index outside the whole batch is left in, to fail as it does in the unsplit model.
    outside = (index < -all_rows) | (index >= all_rows)
    return torch.where(outside, index, (index % all_rows - start).clamp(0, rows - 1))


def among_rows(index: Tensor, start: int, rows: int, all_rows: int) -> Tensor:
    index = index.flatten() % all_rows
    return (index >= start) & (index < start + rows)


def ctc_targets(targets: Tensor, lengths: Tensor, start: int, rows: int) -> Tensor:
    """Return some rows of CTC targets, padded. The batch's are padded too, or else lie end to end."""
    if targets.dim() == 2:
        return targets.narrow(0, start, rows)
    # Where a row begins is known only on the device, so each is gathered, padded to the length of all.
    lengths = lengths.to(targets.device).reshape(-1, 1)
    beginnings = (lengths.cumsum(0) - lengths).narrow(0, start, rows)
    steps = torch.arange(len(targets), device=targets.device)
    return targets[(beginnings + steps) * (steps < lengths.narrow(0, start, rows))]


def batch_total(summand: Tensor, totals: Callable[[int, Tensor], Tensor] | None, number: int) -> Tensor:
    """Return the sum of all microbatches' summands, which have no gradient. Without `totals` there is one."""
    return summand if totals is None else totals(number, summand)
