"""The tensors outside a graph that a call reads and writes: its inputs, buffers and constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.sizes import evaluate
from fxshard.frontend.host import to_host
from fxshard.frontend.trace.effects import Target
from fxshard.frontend.trace.tracer import TracedCall
from fxshard.runtime.copies import to_device
from fxshard.runtime.generation.kv_cache import CacheHandle
from fxshard.runtime.model_state import ModelState


class Effects:
    """Does after a call what the original does during it.

    The graph reads copies of the tensors that are written, so that its backward pass finds their old values.
    """

    def __init__(
        self, traced: TracedCall, inputs: Sequence[Any], constants: Mapping[str, Tensor], state: ModelState
    ) -> None:
        self._traced, self._state = traced, state
        self.inputs_to_read, self.constants_to_read = list(inputs), constants
        self._in_place: dict[int, Tensor] = {}  # by the result that has the new value
        if not traced.writes:
            return
        self.constants_to_read = copies = dict(constants)
        for write in traced.writes:
            if write.target is Target.INPUT:
                self._in_place[write.result] = inputs[write.key]
                self.inputs_to_read[write.key] = inputs[write.key].clone()
            elif write.target is Target.CONSTANT:
                self._in_place[write.result] = constants[write.key]
                copies[write.key] = constants[write.key].clone()
        _check_apart(list(self._in_place.values()), [*inputs, *constants.values()])

    def cuts_a_gradient(self, results: Sequence[Any]) -> bool:
        """Return whether a buffer's new value requires grad. Only its value is kept."""
        writes = (write for write in self._traced.writes if write.target is not Target.INPUT)
        return any(results[write.result].requires_grad for write in writes)

    def apply(self, results: Sequence[Any], sizes: Mapping[str, Any]) -> None:
        kept_on_host = [write.result for write in self._traced.writes if write.target is not Target.INPUT]
        on_host = dict(zip(kept_on_host, to_host([results[result] for result in kept_on_host])))
        for write in self._traced.writes:
            new = on_host.get(write.result, results[write.result])
            if write.target is Target.INPUT:
                # After a training step there is no graph left that a gradient could flow back through.
                with torch.set_grad_enabled(new.requires_grad):
                    self._in_place[write.result].copy_(new)
            elif write.target is Target.CONSTANT:
                self._in_place[write.result].copy_(new)
            else:
                with torch.inference_mode(False):  # a later call may train with it
                    kept = new.clone(memory_format=torch.contiguous_format)
                if write.target is Target.ATTRIBUTE:
                    self._state.assign({write.key: kept})
                else:
                    path, _, name = write.key.rpartition(".")
                    torch_private.set_buffer(self._state.meta_model.get_submodule(path), name, kept)
        assign_attributes(self._traced, self._state, sizes)
        self._state.drop(self._traced.unkept)


def assign_attributes(traced: TracedCall, state: ModelState, sizes: Mapping[str, Any]) -> None:
    """Set the flags and numbers that a call sets."""
    state.assign({at: evaluate(value, sizes) for at, value in traced.assignments.items()})


def _check_apart(written: Sequence[Tensor], read: Sequence[Any]) -> None:
    """Refuse a write that another of the call's tensors would see, since a trace takes them to be apart."""
    tensors = [x for x in read if isinstance(x, Tensor) and not isinstance(x, CacheHandle) and x.numel()]
    by_storage: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for target in written:
        for other in by_storage.get(target.untyped_storage().data_ptr(), ()):
            if other is not target and _overlap(target, other):
                raise FxshardError(
                    "The model writes to a tensor that shares its memory with another input or buffer. "
                    "Pass a clone() of it."
                )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Return whether two views of one storage have a byte in common, as two columns of a table do not."""
    taken = torch.zeros(a.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(x: Tensor) -> Tensor:
        strides = [stride * x.itemsize for stride in x.stride()]
        sizes = [size if stride else min(size, 1) for size, stride in zip(x.shape, strides)]
        return taken.as_strided([*sizes, x.itemsize], [*strides, 1], x.storage_offset() * x.itemsize)

    bytes_of(a).fill_(True)
    return bool(bytes_of(b).any())


class DeviceConstants:
    """Keeps the buffers and constants, which live on the CPU, on the ranks' devices too."""

    def __init__(self) -> None:
        # For each tensor: the values that were copied, and the copies.
        self._copies = WeakTensorKeyDictionary()

    def on(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device == device:
            return tensor
        with torch.inference_mode(False):  # a later call may train with it
            if tensor not in self._copies:
                self._copies[tensor] = tensor.clone(), {}
            copies = self._copies[tensor][1]
            if device not in copies:
                copies[device] = to_device(tensor, device)
        return copies[device]

    def forget_changed(self) -> None:
        """Values are compared, since a write through `.data` leaves no other sign."""
        for tensor, (copied, _) in list(self._copies.items()):
            if not torch.equal(tensor, copied):
                del self._copies[tensor]

    def write_back(self) -> None:
        """Give the tensors on the CPU what Python code has written to their copies."""
        for tensor, (_, copies) in list(self._copies.items()):
            for copy in copies.values():
                if torch_private.writes_to(copy):
                    tensor.copy_(copy)
                    del self._copies[tensor]
                    break
