"""Finds what a forward pass leaves in its modules' plain attributes, which a graph has no place for."""

from typing import Any

import torch
from torch import nn

from fxshard.core import private

Attributes = dict[tuple[str, str], Any]  # by the module's path and the attribute's name
_TORCHS_OWN = frozenset(vars(nn.Module()))


def snapshot(model: nn.Module) -> Attributes:
    """The numbers and tensors, alone or in containers, that the modules hold."""
    found: Attributes = {}
    for path, module in model.named_modules():
        for name in vars(module).keys() - _TORCHS_OWN:
            if held := _contents(vars(module)[name]):
                found[path, name] = held
    return found


def changed(before: Attributes, after: Attributes) -> list[tuple[str, str]]:
    def same(old: list[Any], new: list[Any]) -> bool:
        return len(old) == len(new) and all(
            a is b or (type(a) in (int, float) and type(b) is type(a) and a == b) for a, b in zip(old, new)
        )

    return sorted(key for key, held in after.items() if not same(before.get(key, []), held))


def carry_over(source: nn.Module, target: nn.Module, keys: list[tuple[str, str]]) -> None:
    for path, name in keys:
        vars(target.get_submodule(path))[name] = vars(source.get_submodule(path))[name]


def dotted(key: tuple[str, str]) -> str:
    return ".".join(filter(None, key))


def _contents(item: Any) -> list[Any]:
    found = private.tree_leaves(item) if isinstance(item, list | tuple | dict) else [item]
    return [each for each in found if isinstance(each, torch.Tensor) or type(each) in (int, float)]
