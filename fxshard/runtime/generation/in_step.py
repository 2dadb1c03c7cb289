"""Under torchrun: keeps the ranks' generation loops in step, so that all choose the same tokens."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from fxshard.core import torch_private
from fxshard.frontend.hf_private import wrapped_stopping_criteria
from fxshard.frontend.load.tasks import transformers_model
from fxshard.frontend.trace.python_state import SCALARS
from fxshard.runtime.backends.agreement import SAME_CALLS, agree_on, checksum
from fxshard.runtime.backends.base import Backend


def generate_in_step(backend: Backend, driver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """All ranks have the same logits. With the first one's random state and verdicts, they choose alike."""
    model, device = transformers_model(driver), backend.device
    assert model is not None
    config = kwargs.get("generation_config") or model.generation_config
    _agree_on_request(backend, config, args, kwargs)
    is_cuda = device.type == "cuda"
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            torch.random.fork_rng([device] if is_cuda else [], enabled=bool(backend.world.rank))
        )
        with backend.watched():
            rng = torch.cuda if is_cuda else torch
            rng.set_rng_state(backend.world.from_all(rng.get_rng_state())[0])
        if kwargs.get("stopping_criteria") or kwargs.get("max_time", config.max_time):
            stack.enter_context(wrapped_stopping_criteria(model, lambda own: _FirstRankDecides(own, backend)))
        output = driver.generate(*args, **kwargs | {"synced_gpus": False})
    with backend.watched():
        tokens = output if isinstance(output, Tensor) else output["sequences"]
        agree_on(backend.world, "the tokens", f"checksum {checksum([tokens]):08x}", "")
    return output


def _agree_on_request(
    backend: Backend, config: GenerationConfig, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Later steps compare only tokens, and ranks with other settings would wait for each other."""
    # The first rank alone decides when time is up.
    settings = {key: x for key, x in sorted((config.to_dict() | kwargs).items()) if key != "max_time"}
    leaves = torch_private.tree_leaves((args, settings))
    values = [x for x in leaves if type(x) is Tensor or isinstance(x, SCALARS)]
    digest = checksum(x for x in values if x is not None and not isinstance(x, torch.device))
    with backend.watched():
        agree_on(backend.world, "generate()'s inputs or settings", f"checksum {digest:08x}", SAME_CALLS)


class _FirstRankDecides(StoppingCriteriaList):
    """Criteria such as a time limit may give another verdict on each rank."""

    def __init__(self, criteria: StoppingCriteriaList, backend: Backend) -> None:
        super().__init__(criteria)
        self._backend = backend

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_done = super().__call__(*args, **kwargs)
        verdict = is_done.to("cpu", torch.uint8)
        with self._backend.watched():
            dist.broadcast(verdict, 0, self._backend.world.control)
        return verdict.to(is_done)
