"""Findings on how a context group divides the positions."""

from collections.abc import Iterator

from fxshard.core.plan import Finding
from fxshard.core.words import counted, listed
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.passes.context import divide_context
from fxshard.search.space import SearchSpace

_MOST_OPS_NAMED = 3


def context_findings(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    if config.cp == 1:
        return
    divided = divide_context(space.microbatch_trace, config.cp)
    if not divided.lengths:
        yield Finding(
            "nothing-divided",
            f"cp={config.cp} divides no positions, since the model has none that its ops take apart. Each "
            "GPU of a context group does all of the work.",
        )
    first_module: dict[str, str] = {}
    for gather in divided.gathers:
        first_module.setdefault(gather.op, gather.module or "the model")
    if first_module:
        named = [f"{op} (as in {module})" for op, module in first_module.items()][:_MOST_OPS_NAMED]
        if others := len(first_module) - len(named):
            named.append(counted(others, "other op"))
        yield Finding(
            "gathered-positions",
            f"The positions are gathered for {listed(named)}, so cp={config.cp} saves neither memory nor "
            "time there. The forecast counts that.",
        )
