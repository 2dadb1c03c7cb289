"""Runs the step that `generate` makes for each token with what was set up for the token before.

A later token passes the same guards as any call. If they lead to the same program and division, it is
neither checked nor set up again: the ranks' feeds, their instructions and their transport are kept, and only
its own inputs, sizes and cache entries are put in.
"""

from collections.abc import Callable
from dataclasses import replace

from fxshard.runtime.backends.base import Runner
from fxshard.runtime.job import Job
from fxshard.runtime.program_cache import CompiledCall


def is_repeatable(compiled: CompiledCall) -> bool:
    """Return whether a step goes on from a cache, changes nothing else, and needs no check of its sizes."""
    traced, program = compiled.traced, compiled.program
    has_effects = traced.writes or traced.assignments or traced.unkept or traced.rescalings
    return bool(compiled.call.cache_shard_dims) and not (
        has_effects or program.lowered.spans or program.has_square_mask
    )


class RepeatedStep:
    """A decoding step that is ready to run again. It holds the weights, but no token's tensors."""

    def __init__(self, first: Job, runner_for: Callable[[Job], Runner]) -> None:
        self._job = replace(first, inputs=(), cache_shards={})
        self.division, self.runner = first.division, runner_for(self._job)

    def job_for(self, compiled: CompiledCall, seed: int) -> Job:
        """Return the job of a call that has this step's program and division."""
        self._job.routing_load.start_anew()
        return replace(
            self._job,
            inputs=compiled.inputs,
            sizes=compiled.sizes,
            seed=seed,
            constants=compiled.constants,
            cache_shards=compiled.take_cache_shards(generating=True),
        )
