"""Runs the split and the unsplit model on one batch, and compares them."""

import copy
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList

from fxshard import api
from fxshard.core.errors import FxshardError
from fxshard.core.plan import Plan
from fxshard.core.request import Workload
from fxshard.core.torch_private import tree_map_only
from fxshard.core.words import counted
from fxshard.frontend.example_inputs import example_inputs as inputs_for
from fxshard.frontend.hf_private import has_adapter
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load.reference_model import reference_model, without_randomness
from fxshard.frontend.load.tasks import MEDIA_TASKS
from fxshard.frontend.trace.aliases import Tree
from fxshard.frontend.trace.pytree import Leaf, flatten
from fxshard.frontend.workload import Example, as_example
from fxshard.runtime.model import ShardedModel

log = logging.getLogger("fxshard")

# In float32, as a fraction of a tensor's largest value. Sums in another order differ by far less.
OUTPUT_TOLERANCE = 3e-4
GRADIENT_TOLERANCE = 3e-3
# In half precision the split may be this many times as far from float32 as the unsplit model is.
ROUNDING_FACTOR = 4
# One number, such as a loss, can come out close by luck, so half precision is granted this much rounding.
_LEAST_HALF_ROUNDING = 2.0**-9
# The smallest gradients, such as a key bias's, are judged against this fraction of the largest one.
_GRADIENT_FLOOR = 1e-3
_LEAST_SCALE = 1e-30  # of a tensor that is all zeros
_ADAPTER_STD = 0.02
_DEFAULT_SEQ = 32
_MAX_NEW_TOKENS = 16


@dataclass(frozen=True)
class _Measured:
    """What one model gave for the batch."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Check:
    """One comparison between the split model and the unsplit one."""

    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    """All comparisons for one plan."""

    plan: Plan
    checks: tuple[Check, ...]
    inputs: str = ""  # what the batch had beside text, for a model that takes images or sound

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


def verify(
    model: str | os.PathLike[str] | nn.Module,
    plan: Plan | None = None,
    *,
    example_inputs: object = None,
    **options: Any,
) -> Verdict:
    """Compile a model as `compile` would, and compare it with the unsplit one.

    The unsplit model runs on the CPU. Dropout is off in both, and so is TF32.
    """
    sharded = api.compile(model, plan, example_inputs=example_inputs, **options)
    loading = (sharded.plan.request if plan is None else api.request_of(sharded.plan, options)).loading
    log.info("Loading the unsplit model")
    reference = reference_model(
        model, sharded.source, sharded.full_state_dict, loading, api.access_of(options)
    )
    without_randomness(sharded.source.meta_model)
    _fill_zero_adapters(sharded, reference)
    log.info("Comparing")
    checks = tuple(compare(sharded, reference, example_inputs))
    is_media_known = example_inputs is None and sharded.source.task in MEDIA_TASKS
    return Verdict(
        sharded.plan, checks, _media_tried(sharded.plan.request.workload) if is_media_known else ""
    )


def _media_tried(workload: Workload) -> str:
    if not workload.media_per_row:
        return "text alone"
    return f"text and {counted(workload.media_per_row, 'image' if workload.images else 'sound')} in each row"


@cpu_as_default()
@torch.no_grad()
def _fill_zero_adapters(sharded: ShardedModel, reference: nn.Module) -> None:
    """Give both models the same random values where LoRA starts with zeros, which would hide a fault."""
    rng = torch.Generator().manual_seed(0)
    for name, weight in reference.named_parameters() if has_adapter(reference) else ():
        if "lora_" in name and not weight.any():
            weight.normal_(0, _ADAPTER_STD, generator=rng)
            path, _, attribute = name.rpartition(".")
            getattr(sharded.get_submodule(path), attribute).add_(weight.to(sharded.device))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full. By default cuDNN keeps 10 bits of a convolution's operands, not 23.

    torch has older settings and newer ones for this, and raises where they disagree, so both are set.
    """
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    # torch's stubs lack these objects.
    kernels = [getattr(library, name) for library in (cudnn, mkldnn) for name in ("conv", "rnn")]
    kernels += [getattr(library, "matmul") for library in (torch.backends.cuda, mkldnn)]  # noqa: B009
    precisions = [kernel.fp32_precision for kernel in kernels]
    # Reading an older setting raises if the user has changed only newer ones. It then has its default.
    in_convolutions, in_products = True, "highest"
    with suppress(RuntimeError):
        in_convolutions = cudnn.allow_tf32
    with suppress(RuntimeError):
        in_products = torch.get_float32_matmul_precision()

    def set_all(allow_tf32: bool, matmul_precision: str, newer: list[str]) -> None:
        cudnn.allow_tf32 = allow_tf32
        torch.set_float32_matmul_precision(matmul_precision)
        for kernel, precision in zip(kernels, newer):
            kernel.fp32_precision = precision

    set_all(False, "highest", ["ieee"] * len(kernels))
    try:
        yield
    finally:
        set_all(in_convolutions, in_products, precisions)


@without_tf32()
@cpu_as_default()
def compare(
    sharded: ShardedModel, reference: nn.Module, example_inputs: object = None, mode: str | None = None
) -> list[Check]:
    """Run both models on one batch, in `mode` or else the plan's, and return the comparisons."""
    plan = sharded.plan
    workload = replace(plan.request.workload, mode=mode or plan.mode)
    training = workload.mode == "train"
    batch = min(workload.batch, max(plan.dp * plan.microbatches, 2))
    seq = min(workload.seq, _DEFAULT_SEQ) if "seq" in plan.request.assumed else workload.seq
    if example_inputs is None:
        example_inputs = inputs_for(
            sharded.source,
            batch=batch,
            seq=seq,
            labels=training,
            images=workload.media_per_row,
            image_size=None if "image_size" in plan.request.assumed else workload.image_size,
        )
    example = tree_map_only(Tensor, _on_cpu, as_example(example_inputs))
    sharded.train(training)
    reference.train(training)
    autocast = getattr(torch, workload.autocast) if workload.autocast else None
    split = _measure(sharded, example, training, None)
    unsplit = _measure(reference, example, training, autocast)

    def unsplit_in(dtype: torch.dtype) -> _Measured:
        widened = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, example)
        return _measure(copy.deepcopy(reference).to(dtype), widened, training, None)

    if autocast is not None or any(weight.dtype.itemsize < 4 for weight in reference.parameters()):
        checks = _judge(split, unsplit, unsplit_in(torch.float32), _LEAST_HALF_ROUNDING)
    else:
        checks = _judge(split, unsplit, exact=unsplit)
        if not all(check.ok for check in checks):
            # A gradient that is zero but for rounding shows its scale only against a more exact one.
            with suppress(RuntimeError):  # some kernels have no float64
                checks = _judge(split, unsplit, unsplit_in(torch.float64))
    if workload.mode == "generate":
        new_tokens = min(workload.new_tokens, _MAX_NEW_TOKENS)
        tolerance = next((check.tolerance for check in checks if check.name == "logits"), OUTPUT_TOLERANCE)
        checks.append(_compare_tokens(sharded, reference, example, workload.beams, new_tokens, tolerance))
    return checks


def _on_cpu(x: Tensor) -> Tensor:
    return x.detach().cpu().requires_grad_(x.requires_grad)


def _measure(model: nn.Module, example: Example, training: bool, autocast: torch.dtype | None) -> _Measured:
    """Run a model forward and, when training, backward in the loop that its plan budgets."""
    args, kwargs = example
    train_step = None
    if isinstance(model, ShardedModel) and model.plan.request.workload.loop == "train_step":
        train_step = model.train_step
    model.zero_grad()
    with (
        torch.set_grad_enabled(training and train_step is None),
        torch.autocast("cpu", autocast, autocast is not None),
    ):
        outputs = _named_outputs(model(*args, **kwargs))
    if not training:
        return _Measured(outputs, {})
    loss_name = "loss" if "loss" in outputs else next(iter(outputs))
    if train_step is not None:
        outputs[loss_name] = train_step(*args, **kwargs)
    elif outputs[loss_name].dim() == 0:
        outputs[loss_name].backward()
    else:
        outputs[loss_name].float().square().mean().backward()
    return _Measured(outputs, _gradients(model))


def _named_outputs(result: object) -> dict[str, Tensor]:
    """Return a result's tensors, apart from its cache, each under a name of its own."""
    leaves: list[Leaf] = []
    flatten(result, leaves, [], "output")
    outputs: dict[str, Tensor] = {}
    for value, name, in_cache in leaves:
        if isinstance(value, Tensor) and not in_cache:
            outputs[f"{name} {len(outputs)}" if name in outputs else name] = value
    return outputs


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    if isinstance(model, ShardedModel):
        return model.full_gradients()
    gradients = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    if not gradients:
        raise FxshardError("The model has no trainable weights, so it has no gradients to compare.")
    return gradients


def _largest(x: Tensor) -> float:
    """Return the largest finite magnitude in a tensor."""
    return x.detach().double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _relative_error(got: Tensor | None, want: Tensor, floor: float) -> float:
    """Return the largest difference, as a fraction of the largest wanted value or of `floor`."""
    if got is None or got.shape != want.shape:
        return math.inf
    got, want = got.detach().cpu().double(), want.detach().double()
    same = (got == want) | (got.isnan() & want.isnan())
    apart = (got - want).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)
    return apart.max().item() / max(_largest(want), floor, _LEAST_SCALE) if apart.numel() else 0.0


def _judge(split: _Measured, unsplit: _Measured, exact: _Measured, least_rounding: float = 0) -> list[Check]:
    """Return a check for each output, and one for the worst gradient.

    Both models are measured against `exact`. The unsplit one's error is rounding, and widens the tolerance.
    """

    def check(
        name: str, got: Tensor | None, rounded: Tensor, want: Tensor, tolerance: float, floor: float
    ) -> Check:
        rounding = max(_relative_error(rounded, want, floor), least_rounding)
        if math.isfinite(rounding):
            tolerance += ROUNDING_FACTOR * rounding
        return Check(name, _relative_error(got, want, floor), tolerance)

    checks = [
        check(name, split.outputs.get(name), unsplit.outputs[name], want, OUTPUT_TOLERANCE, floor=0)
        for name, want in exact.outputs.items()
    ]
    if exact.gradients:
        floor = _GRADIENT_FLOOR * max(map(_largest, exact.gradients.values()))
        by_weight = [
            check(name, split.gradients.get(name), unsplit.gradients[name], want, GRADIENT_TOLERANCE, floor)
            for name, want in exact.gradients.items()
        ]
        worst = max(by_weight, key=lambda gradient: gradient.error / gradient.tolerance)
        checks.append(
            replace(worst, name=f"gradients of {len(by_weight)} weights; the worst is {worst.name}")
        )
    return checks


def _compare_tokens(
    sharded: ShardedModel, reference: nn.Module, example: Example, beams: int, tokens: int, tolerance: float
) -> Check:
    """Generate without sampling with both models, which must give the same tokens, apart from near ties."""
    args, kwargs = example
    inputs = {key: x for key, x in kwargs.items() if key != "decoder_input_ids"}
    inputs |= {"do_sample": False, "num_beams": beams, "max_new_tokens": tokens}

    def generated(**settings: bool) -> list[Tree]:
        models: list[Tree] = [sharded, reference]  # a module's type says nothing of `generate`
        return [model.generate(*args, **inputs, **settings) for model in models]

    name = "share of tokens that differ"
    got, want = generated(return_dict_in_generate=False)
    differs = _differing_tokens(got, want)
    if not differs.any():
        return Check(name, 0.0, 0.0)
    got, want = generated(return_dict_in_generate=True, output_scores=True)
    if getattr(want, "scores", None):  # a model that decodes in one pass has none
        error, largest = _decoding_error(sharded, reference, args, inputs | {"num_beams": 1})
        if error > tolerance * largest:
            return Check("logits while decoding", error / largest, tolerance)
        differs = _differing_tokens(got.sequences, want.sequences)
        has_tie = _rows_with_a_tie(got, want, differs, margin=2 * error)
        if forgiven := int((has_tie & differs.any(1)).sum()):
            name += f", apart from {forgiven} of {len(differs)} rows that met a near tie"
        differs &= ~has_tie[:, None]
    return Check(name, differs.double().mean().item(), 0.0)


def _decoding_error(sharded: Tree, reference: Tree, args: Tree, inputs: Tree) -> tuple[float, float]:
    """Return the largest error of a logit, and the largest logit, while both decode the same tokens."""
    want = reference.generate(*args, **inputs, return_dict_in_generate=True, output_scores=True)
    prompt_length = want.sequences.shape[1] - len(want.scores)
    seen: list[Tensor] = []

    def follow_reference(tokens: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.cpu())
        chosen = want.sequences[:, prompt_length + len(seen) - 1, None].to(scores.device)
        return torch.full_like(scores, -math.inf).scatter(1, chosen, 0.0)

    sharded.generate(*args, **inputs, logits_processor=LogitsProcessorList([follow_reference]))
    wanted = torch.stack(want.scores)
    largest = max(_largest(wanted), _LEAST_SCALE)
    return _relative_error(torch.stack(seen), wanted, floor=0) * largest, largest


def _differing_tokens(got: Tensor, want: Tensor) -> Tensor:
    """Return where two batches of tokens differ, as they do wherever only one has a token."""
    differs = torch.ones(len(want), max(got.shape[1], want.shape[1]), dtype=torch.bool)
    length = min(got.shape[1], want.shape[1])
    if len(got) == len(want):
        differs[:, :length] = got.cpu()[:, :length] != want[:, :length]
    return differs


def _rows_with_a_tie(got: Tree, want: Tree, differs: Tensor, margin: float) -> Tensor:
    """Return the rows in which rounding may have chosen another token than the reference did.

    Two logits that are within `margin` of each other can change their order.
    From there on the models continue different texts, which can't be compared. Beams are judged by the
    score of the sequence that wins, which is a mean of log-probabilities.
    """
    if getattr(want, "sequences_scores", None) is not None:
        return (got.sequences_scores.cpu() - want.sequences_scores).abs() <= margin
    prompt_length = want.sequences.shape[1] - len(want.scores)
    length = min(got.sequences.shape[1], want.sequences.shape[1])
    has_tie = torch.zeros(len(differs), dtype=torch.bool)
    for row in range(len(differs)):
        positions = differs[row, :length].nonzero()
        if not len(positions):  # it is only padded further, because another row has gone on for longer
            has_tie[row] = True
        elif (position := int(positions[0])) >= prompt_length:
            scores = want.scores[position - prompt_length][row]
            has_tie[row] = scores.max() - scores[int(got.sequences[row, position])] <= margin
    # Lengths that differ for no row's tie are a fault.
    return has_tie & (has_tie & differs[:, :length].any(1)).any()
