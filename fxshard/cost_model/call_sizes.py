"""The values of a trace's symbols in the calls that a workload makes."""

from fxshard.core.graph import ALL_ROWS, BATCH, ResultRole, Trace, results, value
from fxshard.core.request import Workload
from fxshard.core.sizes import evaluate
from fxshard.cost_model.parallel_config import ParallelConfig, rows_per_input
from fxshard.frontend.workload import TracedWorkload, input_lengths


def microbatch_sizes(traced: TracedWorkload, trace: Trace, config: ParallelConfig) -> dict[str, int]:
    """Return the sizes of the largest microbatch. That of a generation has the whole prompt.

    `trace` is the workload's, after any passes.
    """
    workload, rows = config.workload, config.microbatch_rows
    sizes = trace.sizes | dict.fromkeys(traced.lengths, workload.seq)
    sizes |= {BATCH: rows, ALL_ROWS: max(rows, workload.batch * rows_per_input(workload))}
    for name, size in trace.estimated.items():  # a later one may follow from an earlier one
        sizes[name] = evaluate(size, sizes)
    if workload.mode == "generate":
        return with_decoder_length(traced, sizes, decoder_prompt_length(traced, workload))
    return sizes


def whole_batch_sizes(sizes: dict[str, int]) -> dict[str, int]:
    return sizes | {BATCH: sizes[ALL_ROWS]}


def decoder_prompt_length(traced: TracedWorkload, workload: Workload) -> int:
    """Return the tokens that a decoder begins with: the prompt, or beside an encoder one start token."""
    return workload.seq if _decoder_reads_prompt(traced) else 1


def with_decoder_length(traced: TracedWorkload, sizes: dict[str, int], length: int) -> dict[str, int]:
    if _decoder_reads_prompt(traced):
        return sizes | dict.fromkeys(traced.lengths, length)
    return sizes | dict.fromkeys(input_lengths(traced.trace, traced.decoder_input), length)


def output_bytes(trace: Trace, sizes: dict[str, int]) -> int:
    """Return the unsharded bytes of the results that the caller gets."""
    returned = zip(results(trace.graph), trace.roles)
    return sum(value(result).nbytes(sizes) for result, role in returned if role is not ResultRole.CACHE)


def _decoder_reads_prompt(traced: TracedWorkload) -> bool:
    return bool(input_lengths(traced.trace, traced.decoder_input) & traced.lengths)
