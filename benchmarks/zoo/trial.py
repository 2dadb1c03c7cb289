"""Splits one model type, and compares its outputs, gradients and tokens as `fxshard verify` does."""

import os
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import fxshard
from benchmarks.zoo import rows
from benchmarks.zoo.inputs import BATCH, SEQ, Batches, batches_for, own_prompt
from benchmarks.zoo.rows import Outcome, Row, failed_row
from benchmarks.zoo.small_models import small_model
from fxshard.frontend.example_inputs import example_length
from fxshard.frontend.load.open_model import open_model
from fxshard.frontend.load.tasks import IMAGE_TEXT, MEDIA_TASKS
from fxshard.frontend.media.medium import kind_of
from fxshard.runtime.model import ShardedModel
from fxshard.verify import Check, compare

LAYOUT = {"gpus": 6, "tp": 3, "pp": 2, "microbatches": 2, "objective": "memory", "loop": "backward"}
_LONGEST_CAUSE = 300


def trial(model_type: str, task: str) -> Row:
    """Return a type's row. Rounding can flip a ReLU, so a wrong result is tried again in float64."""
    row = _trial_in(model_type, task, torch.float32)
    if any(outcome.word == rows.WRONG for outcome in row.outcomes):
        exact = _trial_in(model_type, task, torch.float64)
        outcomes = [
            Outcome(rows.IN_FLOAT64) if first.word == rows.WRONG and second.matches else first
            for first, second in zip(row.outcomes, exact.outcomes)
        ]
        row = replace(row, outcomes=tuple(outcomes))
    return row


def _trial_in(model_type: str, task: str, dtype: torch.dtype) -> Row:
    try:
        model = small_model(model_type).to(dtype)
    except Exception as error:
        return failed_row(model_type, task, rows.NOT_BUILT, _cause(error))
    try:
        # Only the model's class tells whether it takes sound, so fxshard finds the other tasks.
        named_task = task if task == IMAGE_TEXT else None
        source = open_model(model, task=named_task, dtype=None, trust_remote_code=False, weights=False)
        task = source.task or task
        batches = batches_for(model_type, source, dtype)
    except Exception as error:
        return failed_row(model_type, task, _word_for(error), _cause(error))
    if cause := _failure(lambda: _infer(model, batches.plain)):
        return failed_row(model_type, task, rows.NOT_BUILT, cause)
    options: dict[str, Any] = {"example_inputs": batches.plain}
    if not batches.are_given:
        options = {"seq": SEQ}
        if task in MEDIA_TASKS:  # asked for, a tower that can't be traced is refused and not left out
            options["seq"] = example_length(source, batches.plain)
            options |= {"images": 1} if kind_of(source) == "image" else {}
    try:
        sharded = fxshard.compile(model, task=named_task, batch=BATCH, **LAYOUT, **options)
    except Exception as error:
        return failed_row(model_type, task, _word_for(error), _cause(error))
    outputs = _outcome(lambda: compare(sharded, model, batches.plain))
    # The tokens come first, since training moves running statistics.
    tokens = _tokens(sharded, model, batches, own_prompt(model_type, dtype))
    outcomes = (outputs, _gradients(sharded, model, batches), tokens)
    keeps_batch_whole = any(finding.kind == "coupled-rows" for finding in sharded.plan.findings)
    share = _fullest_share(sharded, model)
    return Row(model_type, task, outcomes, share, batches.are_given, keeps_batch_whole)


def _tokens(sharded: ShardedModel, model: Any, batches: Batches, given: dict[str, Any]) -> Outcome:
    if not model.can_generate():
        return Outcome(rows.NOT_DONE)
    prompt = given or {name: x for name, x in batches.plain.items() if name != "decoder_input_ids"}
    if cause := _failure(lambda: _generate(model, prompt)):
        return Outcome(rows.NOT_DONE, cause)
    if given:
        return _outcome(lambda: [_same_tokens(sharded, model, given)])
    return _outcome(lambda: compare(sharded, model, batches.plain, "generate"))


def _same_tokens(sharded: Any, model: Any, prompt: dict[str, Any]) -> Check:
    """Compare the tokens alone, for a prompt that `forward` would not take."""
    got, want = (each.generate(**prompt, max_new_tokens=4, do_sample=False) for each in (sharded, model))
    return Check("tokens that differ", float(not torch.equal(got, want)), 0.0)


def _gradients(sharded: ShardedModel, model: nn.Module, batches: Batches) -> Outcome:
    """Compare the gradients of the model's own loss, or if it can't compute one, of its squared outputs."""
    for batch in (batches.labelled, batches.plain):
        if not (cause := _failure(lambda batch=batch: _train(model, batch))):
            return _outcome(lambda batch=batch: compare(sharded, model, batch, "train"))
    return Outcome(rows.NOT_DONE, cause)


@torch.no_grad()
def _infer(model: nn.Module, batch: dict[str, Any]) -> None:
    if not model(**batch)[0].isfinite().all():
        raise ValueError("Its outputs are not finite.")


def _generate(model: Any, prompt: dict[str, Any]) -> None:
    first, second = (model.generate(**prompt, max_new_tokens=4, do_sample=False) for _ in range(2))
    if not torch.equal(*(getattr(result, "sequences", result) for result in (first, second))):
        raise ValueError("Its tokens are random even without sampling.")


def _train(model: nn.Module, batch: dict[str, Any]) -> None:
    """Run a backward pass, and put the running statistics back."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.zero_grad()
    try:
        model.train()(**batch)[0].square().mean().backward()
    finally:
        for name, before in buffers.items():
            if (buffer := model.get_buffer(name)).shape == before.shape:
                buffer.data.copy_(before)
    if not all(weight.grad is None or weight.grad.isfinite().all() for weight in model.parameters()):
        raise ValueError("Its gradients are not finite.")


def _failure(run_unsplit: Callable[[], object]) -> str:
    """Return why the unsplit model fails, or nothing if it does not."""
    try:
        run_unsplit()
    except Exception as error:
        return f"The unsplit model fails. {_cause(error)}"
    return ""


def _outcome(run_checks: Callable[[], list[Check]]) -> Outcome:
    try:
        failed = [check for check in run_checks() if not check.ok]
    except Exception as error:
        return Outcome(_word_for(error), _cause(error))
    cause = "; ".join(f"{x.name}: {x.error:.2g}, where {x.tolerance:.2g} is allowed" for x in failed)
    return Outcome(rows.WRONG if failed else rows.YES, cause)


def _word_for(error: Exception) -> str:
    return rows.REFUSED if isinstance(error, fxshard.FxshardError) else rows.CRASHED


def _cause(error: Exception) -> str:
    """Return an error as one line, without this machine's folders."""
    if os.environ.get("TRACEBACKS"):
        traceback.print_exception(error)
    if isinstance(error, ImportError):
        missing = re.search(r"requires the (\S+) library|No module named '(\w+)", str(error))
        if missing:
            return f"It needs {missing[1] or missing[2]}, which is not installed."
    text = re.sub(r"(?<![\w.])/(?:[\w.-]+/)+", "", " ".join(str(error).split()))
    text = text if isinstance(error, fxshard.FxshardError) else f"{type(error).__name__}: {text}"
    return text if len(text) <= _LONGEST_CAUSE else text[:_LONGEST_CAUSE].rpartition(" ")[0] + " ..."


def _fullest_share(sharded: ShardedModel, model: nn.Module) -> float:
    buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
    fullest = max(rank.memory.weights for rank in sharded.plan.ranks) - buffer_bytes
    return fullest / sum(weight.nbytes for weight in model.parameters())
