"""A plan for a model whose weights were renamed, added or removed after it was compiled."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import takewhile

from torch import nn

from fxshard.core.plan import Placement, Plan
from fxshard.frontend.load.fingerprint import fingerprint


def restructured(plan: Plan, meta_model: nn.Module, new_names: Mapping[str, str]) -> Plan:
    """Return the plan for the meta model's present weights. `new_names` has those that the plan placed.

    A new weight is placed and kept as its counterpart is, but never encoded. Without one it is replicated and
    plain, on the stage of its nearest neighbour in the module tree. Any placement gives the right numbers.
    """
    placed = {new: plan.weights[old] for old, new in new_names.items()}
    weights = dict(meta_model.named_parameters())
    placements = {}
    for name, weight in weights.items():
        if name in placed:
            placements[name] = placed[name]
        elif (like := counterpart(name, meta_model, placed)) is not None:
            placements[name] = replace(placed[like], keeping=replace(placed[like].keeping, encoding=None))
        else:
            placements[name] = _beside(name, tuple(weight.shape), placed)
    model = replace(
        plan.model,
        parameters=sum(weight.numel() for weight in weights.values()),
        fingerprint=fingerprint(meta_model),
        loadable=False,
    )
    return replace(plan, model=model, weights=placements)


def counterpart(name: str, meta_model: nn.Module, placed: Collection[str]) -> str | None:
    """Return the placed weight of the same shape whose name differs only in a key of a dict of modules.

    A second adapter is kept so beside the first, and code that copies one to the other goes slice by slice.
    """
    steps, shape = name.split("."), meta_model.get_parameter(name).shape
    for depth in reversed(range(len(steps))):
        container = meta_model.get_submodule(".".join(steps[:depth]))
        if isinstance(container, nn.ModuleDict | nn.ParameterDict):
            for key in container:
                other = ".".join([*steps[:depth], key, *steps[depth + 1 :]])
                if other in placed and meta_model.get_parameter(other).shape == shape:
                    return other
    return None


def _beside(name: str, shape: tuple[int, ...], placed: Mapping[str, Placement]) -> Placement:
    def common_steps(other: str) -> int:
        pairs = zip(name.split("."), other.split("."))
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    nearest = max(placed, key=common_steps, default=None)
    if nearest is None:
        return Placement(shape, stages=(0,), blocks=(0,))
    return Placement(shape, placed[nearest].stages, placed[nearest].blocks, laps=placed[nearest].laps)
