"""The original's tensors, put together from the ranks' pieces one at a time, and taken apart again."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from fxshard.core.errors import FxshardError
from fxshard.core.ops import select_ranges
from fxshard.core.plan import Ranges
from fxshard.core.ranges import count
from fxshard.frontend.ties import aliases
from fxshard.runtime.engine import Engine
from fxshard.runtime.optimizer_state import Piece
from fxshard.runtime.weights import owned_ranges, ranges_of
from fxshard.runtime.world import rank_at


def stored_buffers(engine: Engine) -> dict[str, Tensor]:
    keys = engine.skeleton.state_dict().keys()
    return {name: buffer for name, buffer in engine.skeleton.named_buffers() if name in keys}


def _put(whole: Tensor, dim: int | None, ranges: Ranges, part: Tensor) -> None:
    if dim is None:
        whole.copy_(part)
        return
    for (start, stop), run in zip(ranges, part.split([stop - start for start, stop in ranges], dim)):
        whole.narrow(dim, start, stop - start).copy_(run)


def whole_tensors(
    engine: Engine, everywhere: bool = True, grads: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """On the CPU. Under torchrun all ranks iterate; unless `everywhere`, only the first is given any."""
    plan, world = engine.plan, engine.world
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for piece in engine.weights.pieces.values():
        pieces[piece.name].append(piece)

    def data(piece: Piece) -> Tensor:
        grad = piece.parameter.grad
        return (
            piece.parameter.detach()
            if not grads
            else torch.zeros_like(piece.parameter)
            if grad is None
            else grad
        )

    for name, weight in engine.skeleton.named_parameters():
        placement, wanted = plan.weights[name], everywhere or not world.rank
        whole = torch.empty(weight.shape if wanted else (), dtype=weight.dtype)
        for piece in pieces[name] if world.rank is None else ():
            _put(whole, piece.dim, piece.ranges, data(piece))
        for member, own in enumerate(owned_ranges(placement, plan.tp) if world.rank is not None else ()):
            holder, ranges = rank_at(plan, 0, placement.stages[0], member), ranges_of(placement, member)
            if not own or not (wanted or world.rank == holder):
                continue
            size = [count(ranges) if dim == placement.dim else n for dim, n in enumerate(weight.shape)]
            part = (
                data(pieces[name][0]).cpu() if world.rank == holder else torch.empty(size, dtype=weight.dtype)
            )
            if everywhere:
                dist.broadcast(part, holder, world.control)
            elif holder:
                (dist.send if world.rank else dist.recv)(part, 0 if world.rank else holder, world.control)
            if wanted:
                _put(whole, placement.dim, ranges, part)
        if wanted:
            yield name, whole
    yield from ((name, buffer.clone()) for name, buffer in stored_buffers(engine).items() if not grads)


def full_state_dict(engine: Engine) -> dict[str, Tensor]:
    names = aliases(engine.skeleton)
    found = {alias: tensor for name, tensor in whole_tensors(engine) for alias in names[name]}
    return {key: found.get(key, value) for key, value in engine.skeleton.state_dict().items()}


def load_whole(engine: Engine, state: Mapping[str, Tensor], strict: bool) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected keys. Nothing changes unless all is well."""
    expected, names = engine.skeleton.state_dict(), aliases(engine.skeleton)
    given = {
        first: state[key]
        for first, group in names.items()
        for key in group
        if key in state and key in expected
    }
    missing = [
        key for first, group in names.items() for key in group if key in expected and first not in given
    ]
    unexpected = [key for key in state if key not in expected]
    if strict and (missing or unexpected):
        raise FxshardError(
            f"The state dict does not match the model: it lacks {missing[:5]} and adds {unexpected[:5]}."
        )
    for name, tensor in given.items():
        if tensor.shape != expected[name].shape:
            raise FxshardError(
                f"{name} has the shape {tuple(tensor.shape)}, not {tuple(expected[name].shape)}."
            )
    with torch.no_grad():
        for piece in engine.weights.pieces.values():
            if (whole := given.get(piece.name)) is not None:
                piece.parameter.copy_(
                    whole if piece.dim is None else select_ranges(whole, piece.dim, piece.ranges)
                )
        for name, buffer in stored_buffers(engine).items():
            buffer.copy_(given.get(name, buffer))
    engine.buffers_changed()
    return missing, unexpected
