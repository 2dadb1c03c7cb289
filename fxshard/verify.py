"""Runs the split and the unsplit model on one batch, and compares them."""

import copy
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxshard import api
from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.core.torch_private import tree_map_only
from fxshard.frontend.example_inputs import example_inputs as inputs_for
from fxshard.frontend.load.reference_model import reference_model, without_randomness
from fxshard.frontend.trace.pytree import Leaf, flatten
from fxshard.frontend.workload import Example, as_example
from fxshard.runtime.model import ShardedModel

log = logging.getLogger("fxshard")

# In float32, as a share of a tensor's largest value. Sums in another order differ by far less.
OUTPUT_TOLERANCE = 3e-4
GRADIENT_TOLERANCE = 3e-3
# In half precision the split may be this many times as far from float32 as the unsplit model is.
ROUNDING_FACTOR = 4
_SEQ, _NEW_TOKENS = 32, 16  # unless they were asked for

Measured = tuple[dict[str, Tensor], dict[str, Tensor]]  # outputs and gradients


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


def verify(model: Any, plan: Plan | None = None, *, example_inputs: Any = None, **options: Any) -> Verdict:
    """Takes what `compile` takes. The unsplit model runs on the CPU, and dropout is off in both."""
    sharded = api.compile(model, plan, example_inputs=example_inputs, **options)
    log.info("Loading the unsplit model")
    reference = reference_model(
        model, sharded.source, sharded.full_state_dict, options.get("trust_remote_code", False)
    )
    without_randomness(sharded.source.meta_model)
    log.info("Comparing")
    return Verdict(sharded.plan, tuple(compare(sharded, reference, example_inputs)))


def compare(
    sharded: ShardedModel, reference: nn.Module, example_inputs: Any = None, mode: str | None = None
) -> Iterator[Check]:
    """In `mode`, or else the plan's."""
    plan = sharded.plan
    work = replace(plan.request.workload, mode=mode or plan.mode)
    training = work.mode == "train"
    batch = min(work.batch, max(plan.dp * plan.microbatches, 2))
    seq = min(work.seq, _SEQ) if "seq" in plan.request.assumed else work.seq
    made = example_inputs or inputs_for(sharded.source, batch=batch, seq=seq, labels=training)
    example = as_example(made)
    sharded.train(training)
    reference.train(training)
    autocast = getattr(torch, work.autocast) if work.autocast else None
    got = _measure(sharded, example, training, None)
    want = _measure(reference, example, training, autocast)
    is_half = autocast is not None or any(weight.dtype.itemsize < 4 for weight in reference.parameters())

    def widened(dtype: torch.dtype) -> Measured:
        wide = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, example)
        return _measure(copy.deepcopy(reference).to(dtype), wide, training, None)

    # One number, such as a loss, can come out close by luck, so half precision has a least error.
    checks = _judged(got, want, widened(torch.float32), 2.0**-9) if is_half else _judged(got, want, want, 0)
    if not is_half and not all(check.ok for check in checks):
        # A gradient that is zero but for rounding shows its scale only against a more exact one.
        with suppress(RuntimeError):  # some kernels have no float64
            checks = _judged(got, want, widened(torch.float64), 0)
    yield from checks
    if work.mode == "generate":
        yield _tokens(sharded, reference, example, work.beams, min(work.new_tokens, _NEW_TOKENS))


def _measure(model: Any, example: Example, training: bool, autocast: Any) -> Measured:
    args, kwargs = example
    is_split = isinstance(model, ShardedModel)
    by_step = is_split and model.plan.request.workload.loop == "train_step"
    model.zero_grad()
    with (
        torch.set_grad_enabled(training and not by_step),
        torch.autocast("cpu", autocast, autocast is not None),
    ):
        result = model(*args, **kwargs)
    leaves: list[Leaf] = []
    flatten(result, leaves, [], "output")
    outputs: dict[str, Tensor] = {}
    for x, name, cached in leaves:
        if isinstance(x, Tensor) and not cached:
            outputs[f"{name} {len(outputs)}" if name in outputs else name] = x
    if not training:
        return outputs, {}
    if by_step:
        outputs["loss" if "loss" in outputs else next(iter(outputs))] = model.train_step(*args, **kwargs)
    else:
        first = outputs.get("loss", next(iter(outputs.values())))
        (first if first.dim() == 0 else first.float().square().mean()).backward()
    if is_split:
        return outputs, model.full_gradients()
    learning = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not learning:
        raise FxshardError("The model has no trainable weights, so it has no gradients to compare.")
    return outputs, {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in learning.items()}


def _largest(x: Tensor) -> float:
    return x.detach().double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _distance(got: Tensor | None, want: Tensor, floor: float) -> float:
    if got is None or got.shape != want.shape:
        return math.inf
    got, want = got.detach().cpu().double(), want.detach().double()
    same = (got == want) | (got.isnan() & want.isnan())
    apart = (got - want).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)
    return apart.max().item() / max(_largest(want), floor, 1e-30) if apart.numel() else 0.0


def _judged(got: Measured, want: Measured, exact: Measured, least_rounding: float) -> list[Check]:
    """Each output, and the worst gradient."""

    def checks(part: int, tolerance: float, floor: float) -> Iterator[Check]:
        for name, value in exact[part].items():
            rounding = max(_distance(want[part][name], value, floor), least_rounding)
            allowed = tolerance + ROUNDING_FACTOR * (rounding if math.isfinite(rounding) else 0)
            yield Check(name, _distance(got[part].get(name), value, floor), allowed)

    found = list(checks(0, OUTPUT_TOLERANCE, 0))
    if exact[1]:  # the smallest gradients, such as a key bias's, are judged against the others
        floor = 1e-3 * max(map(_largest, exact[1].values()))
        worst = max(checks(1, GRADIENT_TOLERANCE, floor), key=lambda check: check.error / check.tolerance)
        found.append(replace(worst, name=f"gradients of {len(exact[1])} weights; the worst is {worst.name}"))
    return found


def _tokens(sharded: ShardedModel, reference: Any, example: Example, beams: int, tokens: int) -> Check:
    inputs = {key: x for key, x in example[1].items() if key != "decoder_input_ids"}
    settings = {
        "do_sample": False,
        "num_beams": beams,
        "max_new_tokens": tokens,
        "return_dict_in_generate": False,
    }
    got, want = (model.generate(*example[0], **inputs, **settings).cpu() for model in (sharded, reference))
    wrong = (got != want).double().mean().item() if got.shape == want.shape else 1.0
    return Check("share of tokens that differ", wrong, 0.0)
