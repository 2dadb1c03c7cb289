"""A plan: where every weight goes, what that is forecast to cost, and why it was chosen.

Rank `(replica * pp + stage) * tp + t` is member `t` of its stage's tensor group.
"""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fxshard.core.mesh import Pipeline
from fxshard.core.request import Request

if TYPE_CHECKING:
    from rich.console import RenderableType

Ranges = tuple[tuple[int, int], ...]  # sorted, disjoint and half open


@dataclass(frozen=True)
class Placement:
    """Where one parameter lives."""

    shape: tuple[int, ...]
    # One entry for each use in the planned graph. Tied weights have several, maybe on several stages.
    stages: tuple[int, ...]
    blocks: tuple[int, ...]  # the recomputation block of each use
    dim: int | None = None  # the dimension that is split in a tensor group, if any
    ranges: tuple[Ranges, ...] = ()  # of `dim`, for each member of the group; they may overlap


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    kv_cache: int
    overhead: int


@dataclass(frozen=True)
class Rank:
    rank: int
    stage: int
    limit_bytes: int
    sent_bytes: int
    memory: Memory

    @property
    def peak_bytes(self) -> int:
        return sum(vars(self.memory).values())


@dataclass(frozen=True)
class Crossing:
    """A tensor that passes from one stage to the next."""

    module: str  # the path of the module that made it; empty for the model itself
    shape: tuple[int, ...]  # unsplit, for one microbatch
    nbytes: int  # sent by one tensor group for one microbatch


@dataclass(frozen=True)
class Stage:
    modules: tuple[str, ...]  # the largest modules that it holds whole, in running order
    forward_seconds: float  # for one microbatch, collectives and transfers included
    backward_seconds: float
    blocks: int
    recomputed_blocks: int
    sends: tuple[Crossing, ...]


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


@dataclass(frozen=True)
class Alternative:
    """A layout that lost."""

    kind: str  # "runner-up", or "even-split" for the same number of layers on every GPU
    tp: int
    pp: int
    dp: int
    microbatches: int
    step_seconds: float
    comm_bytes: int
    peak_bytes: int  # of its fullest rank
    fits: bool
    reason: str  # why it lost, in a few words


@dataclass(frozen=True)
class Advice:
    """A change that was planned too, and fits."""

    message: str  # "the fewest GPUs"
    flags: str  # "--gpus 14"


@dataclass(frozen=True)
class Generation:
    first_token_seconds: float
    tokens_per_second: float  # over the whole batch
    longest_context: int  # prompt and new tokens together


@dataclass(frozen=True)
class ModelInfo:
    name: str  # as the user gave it, or the class of a module
    architecture: str  # the class
    parameters: int
    trainable: int
    dtypes: tuple[str, ...]  # of the weights, the most common first
    fingerprint: str  # of the parameters' names, shapes and ties
    loadable: bool  # `name` is a hub name or a path that `compile` takes


@dataclass(frozen=True, repr=False)
class Plan:
    model: ModelInfo
    request: Request
    tp: int
    pp: int
    dp: int
    microbatches: int
    zero: int
    recomputed: tuple[int, ...]  # blocks whose activations are made again in the backward pass
    step_seconds: float
    ranks: tuple[Rank, ...]
    stages: tuple[Stage, ...]
    weights: dict[str, Placement]
    findings: tuple[Finding, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    advice: tuple[Advice, ...] = ()
    generation: Generation | None = None

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def pipeline(self) -> Pipeline:
        """The mesh of each stage."""
        return Pipeline.uniform(self.tp, self.pp, self.dp)

    @property
    def mode(self) -> str:
        return self.request.workload.mode

    @property
    def comm_bytes(self) -> int:
        return sum(rank.sent_bytes for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return all(rank.peak_bytes <= rank.limit_bytes for rank in self.ranks)

    # Storage and rendering import this module, so the methods below import them on use.

    def to_dict(self) -> dict[str, Any]:
        """The whole plan in JSON's types."""
        from fxshard.core import plan_format

        return plan_format.to_dict(self)

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Plan":
        from fxshard.core import plan_format

        return plan_format.from_dict(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. An interrupted save leaves the previous file as it was."""
        from fxshard.core import plan_format

        plan_format.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Read a saved plan, refusing one that is damaged or has a newer format."""
        from fxshard.core import plan_format

        return plan_format.load(path)

    def __rich__(self) -> "RenderableType":
        from fxshard.visualize.terminal import Report

        return Report(self)

    def _repr_html_(self) -> str:
        from fxshard.visualize.page import html_fragment

        return html_fragment(self)

    def __repr__(self) -> str:
        layout = f"tp={self.tp}, pp={self.pp}, dp={self.dp}, microbatches={self.microbatches}"
        return f"Plan({self.model.name!r}, mode={self.mode!r}, gpus={self.gpus}, {layout}, fits={self.fits})"
