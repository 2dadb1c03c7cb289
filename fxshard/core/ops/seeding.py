"""Seeds of their own for random ops, and recomputation, which relies on them to draw the same numbers again.

The user's generators are as they were afterwards.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fxshard.core.errors import FxshardError
from fxshard.core.ops.decoded_weights import decoding_again, is_decoding_again

Result = TypeVar("Result")

_PROBE_DRAWS = 16
# Autograd has a thread for each device, and two of them may recompute regions that seed one generator.
_SEEDING = threading.RLock()


class _Generator(Protocol):
    """What is needed of a `torch.Generator`."""

    def get_state(self) -> Tensor: ...

    def set_state(self, state: Tensor, /) -> object: ...

    def manual_seed(self, seed: int, /) -> object: ...


class _ModuleGenerator:
    """The generator of a device whose module, such as `torch.mps`, has only functions for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, getattr(torch, device.type)

    def get_state(self) -> Tensor:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self._device)

    def manual_seed(self, seed: int) -> None:
        self._module.manual_seed(seed)


def _generator(device: torch.device) -> _Generator:
    """Return the generator that random ops on a device draw from. A device may have none of its own."""
    module = getattr(torch, device.type, None)
    if module is not None and hasattr(module, "default_generators"):
        index = module.current_device() if device.index is None else device.index
        if not module.default_generators:  # They are made when the device is first used.
            module.init()
        return module.default_generators[index]
    if all(hasattr(module, name) for name in ("get_rng_state", "set_rng_state", "manual_seed")):
        return _ModuleGenerator(device)
    return torch.default_generator


@cache
def _check_that_seeds_hold(device: torch.device) -> None:
    """Refuse a device on which the ranks, which must draw alike, would each draw their own numbers."""
    generator = _generator(device)
    state, draws = generator.get_state(), []
    for _ in range(2):
        generator.manual_seed(0)
        draws.append(torch.rand(_PROBE_DRAWS, device=device))
    generator.set_state(state)
    if not torch.equal(*draws):
        raise FxshardError(
            f"Random numbers on {device} can't be seeded, so the ranks would not agree on them. "
            "Turn off dropout and other random ops, as model.eval() does."
        )


def reseed(device: torch.device, *key: int) -> Tensor:
    """Give the next random op a seed of its own, so that ranks agree and recomputation repeats it."""
    generator = _generator(device)
    if device.type != "cpu" and (
        generator is torch.default_generator or isinstance(generator, _ModuleGenerator)
    ):
        _check_that_seeds_hold(device)
    state = generator.get_state()
    generator.manual_seed(hash(key) % 2**63)
    return state


def restore(device: torch.device, state: Tensor) -> None:
    """Undo `reseed`, given what it returned."""
    _generator(device).set_state(state)


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Draw as between `reseed` and `restore`, on any of autograd's threads."""
    with _SEEDING:
        state = reseed(device, *key)
        try:
            yield
        finally:
            restore(device, state)


def recompute(region: Callable[..., Result], *args: object) -> Result:
    """Run a region, keeping only its inputs for the backward pass."""
    if is_decoding_again():  # `checkpoint` has hooks of its own, which would keep the decoded weights
        region = decoding_again()(region)
    # A region with random ops has their devices among its inputs.
    generators = [_generator(device) for device in {arg for arg in args if isinstance(arg, torch.device)}]

    def restoring_generators(*args: object) -> Result:
        with _SEEDING:
            states = [generator.get_state() for generator in generators]
            try:
                return region(*args)
            finally:  # Recomputation stops at the last tensor that it needs, which may be before a `restore`.
                for generator, state in zip(generators, states):
                    generator.set_state(state)

    run = restoring_generators if generators else region
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
