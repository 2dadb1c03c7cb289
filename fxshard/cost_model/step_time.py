"""The time of a step, from the times of its stages."""

from fxshard.cost_model.arrays import Array


def pace_seconds(microbatch_s: Array, once_s: Array, microbatches: int) -> Array:
    """Return what a stage adds to one microbatch's trip through the pipeline, if it is the slowest."""
    return (microbatches - 1) * microbatch_s + once_s


def step_seconds(microbatch_s: Array, once_s: Array, microbatches: int) -> float:
    return float(microbatch_s.sum() + pace_seconds(microbatch_s, once_s, microbatches).max())
