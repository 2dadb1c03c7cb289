"""What happens after each pass: `FXSHARD_DUMP=folder` writes its graph, and `FXSHARD_VERIFY=1` checks it."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from torch.fx import Graph

from fxshard.core.errors import FxshardError
from fxshard.core.graph import Trace
from fxshard.passes import printer, verify
from fxshard.passes.microbatch import Microbatched
from fxshard.passes.pipeline import StageGraph
from fxshard.passes.to_local import RankGraph


class Inspector:
    """Dumps and verifies the graphs of one lowering. Without either variable it does nothing."""

    def __init__(self, tp: int) -> None:
        self._tp = tp
        self._verifies = os.environ.get("FXSHARD_VERIFY") == "1"
        self._dump_root = os.environ.get("FXSHARD_DUMP")
        self._folder: Path | None = None

    def after_tracing(self, trace: Trace) -> None:
        self._inspect(
            "0_trace", partial(printer.format_graph, trace.graph), partial(verify.check_trace, trace)
        )

    def after_divide_batch(self, microbatch: Microbatched) -> None:
        text = partial(_format_microbatch, microbatch)
        self._inspect("1_divide_batch", text, partial(verify.check_microbatched, microbatch))

    def after_divide_context(self, own: Trace) -> None:
        text = partial(printer.format_graph, own.graph)
        self._inspect("1_divide_context", text, partial(verify.check_context_divided, own))

    def after_propagate_shardings(self, sharded: Trace) -> None:
        text = partial(printer.format_graph, sharded.graph)
        self._inspect("2_propagate_shardings", text, partial(verify.check_sharded, sharded, self._tp))

    def after_split_stages(self, sharded: Trace, stages: Sequence[StageGraph]) -> None:
        text = partial(printer.format_stages, sharded.graph, stages)
        self._inspect("3_split_stages", text, partial(verify.check_stages, sharded, stages))

    def after_to_local(self, rank: RankGraph, stage: StageGraph, rank_name: str) -> None:
        text = partial(printer.format_rank_graph, rank)
        self._inspect(f"4_to_local.{rank_name}", text, partial(verify.check_rank_graph, rank, stage))

    def after_outline_regions(self, rank: RankGraph, stage: StageGraph, rank_name: str) -> None:
        text = partial(printer.format_rank_graph, rank)
        self._inspect(f"5_outline_regions.{rank_name}", text, partial(verify.check_rank_graph, rank, stage))

    def after_lockstep(self, graph: Graph, stage: int) -> None:
        """Inspect what a process runs for a stage: its ranks' graphs as one, with the regions outlined."""
        self._inspect(f"5_lockstep.stage{stage}", partial(str, graph), partial(verify.check_order, graph))

    def _inspect(self, step: str, text: Callable[[], str], check: Callable[[], None]) -> None:
        """Dump first, so that a broken graph is there to look at. `step` is a number and the pass's name."""
        if self._dump_root:
            try:
                self._folder = self._folder or _new_folder(Path(self._dump_root), self._tp)
                (self._folder / f"{step}.txt").write_text(text(), encoding="utf-8")
            except OSError as error:
                raise FxshardError(f"Can't write to FXSHARD_DUMP={self._dump_root}: {error}") from error
        if self._verifies:
            try:
                check()
            except verify.BrokenInvariant as error:
                _, _, pass_name = step.partition("_")
                raise verify.BrokenInvariant(f"The pass {pass_name} broke an invariant. {error}") from None


def _format_microbatch(microbatch: Microbatched) -> str:
    merges = (f"result {position}: {merge}\n" for position, merge in enumerate(microbatch.merges))
    return printer.format_graph(microbatch.trace.graph) + "".join(merges)


def _new_folder(root: Path, tp: int) -> Path:
    """Make the next numbered folder. The processes of one job may all be doing that."""
    root.mkdir(parents=True, exist_ok=True)
    number = len(list(root.iterdir()))
    while True:
        folder = root / f"{number:03}_tp{tp}"
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
        else:
            return folder
