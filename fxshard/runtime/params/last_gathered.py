"""Keeps the weight that was last gathered, for code that reads one weight many times between two calls.

A loss that goes through the output head in chunks does so. Only one is kept, so that reading all weights
never puts the whole model on one device.
"""

from torch import Tensor

from fxshard.runtime.backends.base import Backend
from fxshard.runtime.params import changes
from fxshard.runtime.params.store import ParameterStore


class LastGathered:
    """One whole weight, with the versions of the slices that it was made from."""

    def __init__(self) -> None:
        self._whole: Tensor | None = None
        self._key: tuple[str, list[changes.Version]] | None = None

    def gather(self, backend: Backend, store: ParameterStore, name: str) -> Tensor:
        slices = [weight_slice.parameter for weight_slice in store.slices_of[name]]
        is_offloaded = store.plan.weights[name].keeping.on_host  # which ranks without a slice must see too
        if is_offloaded or backend.device.type == "cpu" or any(parameter.is_cpu for parameter in slices):
            return backend.gather(store, name, Tensor.detach)  # a write to the CPU's memory can go unseen
        for parameter in slices:
            changes.watch(parameter)
        key = name, [changes.version_of(parameter) for parameter in slices]
        if backend.on_any_rank(f"reading {name}", key != self._key) or self._whole is None:
            self.forget()
            self._whole, self._key = backend.gather(store, name, Tensor.detach), key
        return self._whole

    def forget(self) -> None:
        self._whole = self._key = None
