"""What the report says, as plain text and rows. The terminal and the page only lay it out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import PurePath

from fxshard.core.module_paths import largest_modules
from fxshard.core.plan import Advice, Alternative, Crossing, Finding, Plan, Rank, fullest
from fxshard.core.request import FRAMES_PER_SECOND, Workload
from fxshard.core.units import format_bytes, format_count, format_seconds, format_widths
from fxshard.core.words import counted, fold_ranks, span
from fxshard.visualize import kept
from fxshard.visualize.names import fold_modules, short_name

MEMORY_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "activations": "activations",
    "kv_cache": "KV cache",
    "overhead": "overhead",
}
STEP_NAMES = {"train": "A training step", "generate": "Generating", "infer": "A forward pass"}
NO_ADVICE = "None of the settings that were tried fits."
# The findings that together explain a layout. They stand in a section of their own, near the top.
_EXPLAINING = (
    "uneven-count",
    "uneven-layout",
    "idle-gpus",
    "mixed-gpus",
    "uneven-heads",
    "even-count",
    "experts",
)
_EXECUTORS = {"torchrun": "under torchrun", "one-process": "in one process"}


@dataclass(frozen=True)
class MemoryRow:
    """One bar of the memory chart, which stands for one GPU or several."""

    gpus: str  # their ranks, and their profile if the cluster has several
    stages: str
    fullest: Rank
    alike: bool  # all of the row's GPUs have the fullest one's figures

    @property
    def over(self) -> bool:
        return self.fullest.peak_bytes > self.fullest.limit_bytes


@dataclass(frozen=True)
class StageRow:
    """One line of the list of stages, which stands for one stage or several."""

    stages: str
    modules: list[str]
    cost: str
    sends: str  # what crosses the stage boundary after it; empty for the last


def fullest_working(plan: Plan) -> Rank:
    """Return the fullest of the ranks that are not idle."""
    return fullest(rank for rank in plan.ranks if rank.stage is not None)


def headline(plan: Plan) -> tuple[str, str]:
    """Return the verdict, and what it is about."""
    subject = f"{short_name(plan.model)} on {_gpus(plan)}"
    return "FITS" if plan.fits else "DOES NOT FIT", subject


def _gpus(plan: Plan) -> str:
    """Return `8 x t4`, or `2 x rtx-4090 + 1 x rtx-3090`."""
    names = Counter(plan.request.cluster.gpu_of(rank).name for rank in range(plan.gpus))
    return " + ".join(f"{count:,} x {name}" for name, count in names.items())


def forecast(plan: Plan) -> list[str]:
    """Return the sentences on memory, time and traffic that open the report."""
    rank = fullest_working(plan)
    peak, limit = format_bytes(rank.peak_bytes), format_bytes(rank.limit_bytes)
    if rank.peak_bytes > rank.limit_bytes:
        short = format_bytes(rank.peak_bytes - rank.limit_bytes)
        shortfall = f"In the closest layout GPU {rank.rank} needs {peak} and has {limit}: {short} short."
        return [shortfall, *kept.host_memory(plan)]
    if not plan.fits:
        return [*kept.host_memory(plan), f"The fullest GPU then needs {peak} of {limit}."]
    sent = format_bytes(plan.comm_bytes) if plan.comm_bytes else "nothing"
    lines = [
        f"The fullest GPU needs {peak} of {limit}. Every figure is a forecast.",
        *kept.host_memory(plan),
        f"{STEP_NAMES[plan.mode]} takes {format_seconds(plan.step_seconds)} and sends {sent} between GPUs.",
    ]
    if plan.other_step_seconds is not None and plan.gpus > 1:
        priced, other = _EXECUTORS[plan.request.executor], _EXECUTORS[plan.request.other_executor]
        lines.append(f"That is {priced}; {other} it takes {format_seconds(plan.other_step_seconds)}.")
    lines += kept.host_copies(plan)
    if generation := plan.generation:
        rate = generation.tokens_per_second
        lines += [
            f"The first token comes after {format_seconds(generation.first_token_seconds)}, "
            f"then {rate:,.{1 if rate < 100 else 0}f} tokens/s over the batch.",
            f"The longest context that fits is {generation.longest_context:,} tokens.",
        ]
    return lines


def shortfall(plan: Plan) -> str:
    """Return what a plan that does not fit lacks, and what would fit, for an error's message."""
    worst = max(plan.ranks, key=lambda rank: rank.peak_bytes - rank.limit_bytes)
    place, needed_bytes, limit_bytes = f"GPU {worst.rank}", worst.peak_bytes, worst.limit_bytes
    if needed_bytes <= limit_bytes:
        place, needed_bytes = "a node's host", plan.host_bytes
        limit_bytes = plan.request.cluster.host_memory_bytes or 0
    text = f"at best {place} needs {format_bytes(needed_bytes)} and has {format_bytes(limit_bytes)}."
    for changes_numbers, opening in ((False, "It fits with"), (True, "With other numbers, it fits with")):
        if flags := [tip.flags for tip in plan.advice if tip.changes_numbers == changes_numbers]:
            text += f" {opening} {'; or '.join(flags)}."
    return text


def advice_note(tip: Advice) -> str:
    """Return what stands beside a change's flags."""
    return f"{tip.message}; changes the numbers" if tip.changes_numbers else tip.message


def facts(plan: Plan) -> dict[str, str]:
    """Return the parallel configuration and everything that the forecast rests on, by label."""
    return {"Layout": _parallel_configuration(plan), **kept.facts(plan), **request_facts(plan)}


def request_facts(plan: Plan) -> dict[str, str]:
    """Return what was asked for, by label."""
    model, request = plan.model, plan.request
    size = f"{model.architecture}, {format_count(model.parameters)} parameters"
    if plan.mode == "train" and model.trainable != model.parameters:
        size += f" ({format_count(model.trainable)} trainable)"
    objective = {
        "comm": f"the fewest bytes sent, within {request.slack * 100:g}% of the fastest",
        "time": "the fastest step",
        "memory": "the lowest peak",
    }[request.objective]
    pinned = ", ".join(request.pins.chosen)
    hardware = f"{_gpus(plan)}{_assumed(plan, 'gpu')}"
    if plan.gpus > request.cluster.gpus_per_node:
        hardware += f", {request.cluster.gpus_per_node} to a node"
    elif plan.gpus > 1:
        hardware += " in one node"
    return {
        "Model": size,
        "Workload": _workload(plan),
        "Hardware": hardware,
        "Objective": objective + (f"; pinned: {pinned}" if pinned else ""),
    }


def _assumed(plan: Plan, option: str) -> str:
    return " (assumed)" if option in plan.request.assumed else ""


def _parallel_configuration(plan: Plan) -> str:
    parts = [
        f"tensor {plan.tp} x pipeline {plan.pp} x data {plan.dp}"
        if plan.has_equal_widths
        else f"{plan.pp} stages of tensor {format_widths(plan.widths)} x data {plan.dp}",
        counted(plan.microbatches, "microbatch"),
    ]
    if plan.cp > 1:
        parts[0] += f" x context {plan.cp}"
    if plan.idle:
        parts.insert(1, f"{counted(plan.idle, 'GPU')} idle")
    if plan.sequence_parallel:
        parts.append("sequence-parallel")
    if not plan.pass_order.is_plain:
        parts.append(f"interleaved in {plan.laps} laps" if plan.laps > 1 else plan.schedule)
    if plan.expert_parallel:
        parts.append("expert-parallel")
    if plan.zero:
        parts.append(f"ZeRO-{plan.zero}")
    if plan.mode == "train":
        recomputed = sum(stage.recomputed_blocks for stage in plan.stages)
        blocks = counted(sum(stage.blocks for stage in plan.stages), "block")
        parts.append(f"{recomputed} of {blocks} recomputed" if recomputed else "no recomputation")
    if plan.chunked_mlps:
        parts.append("MLPs in chunks")
    return ", ".join(parts)


def _workload(plan: Plan) -> str:
    workload = plan.request.workload
    tokens, beams = counted(workload.new_tokens, "token"), counted(workload.beams, "beam")
    mode = {
        "infer": "infer",
        "train": f"train with {workload.optimizer} and {workload.loop}()",
        "generate": f"generate {tokens} with {beams}",
    }[workload.mode]
    parts = [
        mode,
        f"batch {workload.batch:,}{_assumed(plan, 'batch')}",
        f"seq {workload.seq:,}{_assumed(plan, 'seq')}",
    ]
    if not workload.padded:
        parts.append("no padding")
    if media := _media(workload):
        parts.append(media + _assumed(plan, "sounds" if workload.images is None else "images"))
    if dtypes := workload.dtype or " and ".join(plan.model.dtypes):
        parts.append(dtypes + (" (the model's own)" if "dtype" in plan.request.assumed else ""))
    if workload.autocast:
        parts.append(f"autocast to {workload.autocast}")
    if plan.has_master_weights:
        parts.append("float32 master weights")
    if workload.task:
        parts.append(f"task {workload.task}{_assumed(plan, 'task')}")
    return ", ".join(parts)


def _media(workload: Workload) -> str:
    """Return what each row has beside text, or nothing for a model that takes only text."""
    if workload.images:
        return f"{counted(workload.images, 'image')} of {workload.image_size} pixels in each row"
    if workload.sounds and workload.sound_frames:
        return f"a sound of {workload.sound_frames / FRAMES_PER_SECOND:g} s in each row"
    return "text alone" if 0 in (workload.images, workload.sounds) else ""


def explanation_title(plan: Plan) -> str:
    return f"How the {plan.gpus:,} GPUs are used"


def explanation(plan: Plan) -> list[Finding]:
    """Return what does not divide, what was done about it, and what that costs, in this order."""
    explaining = [finding for finding in plan.findings if finding.kind in _EXPLAINING]
    return sorted(explaining, key=lambda finding: _EXPLAINING.index(finding.kind))


def other_findings(plan: Plan) -> list[Finding]:
    return [finding for finding in plan.findings if finding.kind not in _EXPLAINING]


def used_parts(plan: Plan) -> dict[str, str]:
    """Return the labels of the kinds of memory that any rank needs."""
    return {
        part: label
        for part, label in MEMORY_LABELS.items()
        if any(getattr(r.memory, part) for r in plan.ranks)
    }


def memory_rows(plan: Plan, most: int) -> list[MemoryRow]:
    """Return the rows of the memory chart.

    Identical GPUs share a row. Then, while there are more than `most` rows, ever less similar ones do.
    """
    gpu_of = plan.request.cluster.gpu_of
    keys: tuple[Callable[[Rank], Hashable], ...] = (
        lambda rank: (rank.stage, rank.limit_bytes, gpu_of(rank.rank).name, rank.memory),
        lambda rank: (rank.stage, rank.limit_bytes, gpu_of(rank.rank).name),
        lambda rank: None if rank.stage is None else _row_of(rank.stage, plan.pp, most),
    )
    for key in keys:
        groups = defaultdict(list)
        for rank in plan.ranks:
            groups[key(rank)].append(rank)
        if len(groups) <= most:
            break
    return [
        MemoryRow(
            gpus=_ranks_and_profile(plan, group),
            stages=_stages_of(group),
            fullest=fullest(group),
            alike=len({(rank.limit_bytes, rank.memory) for rank in group}) == 1,
        )
        for group in groups.values()
    ]


def _ranks_and_profile(plan: Plan, ranks: Sequence[Rank]) -> str:
    cluster, numbers = plan.request.cluster, [rank.rank for rank in ranks]
    name, *others = {cluster.gpu_of(number).name for number in numbers}
    return fold_ranks(numbers) + (f" {PurePath(name).name}" if cluster.is_mixed and not others else "")


def _stages_of(ranks: Sequence[Rank]) -> str:
    stages = [rank.stage for rank in ranks if rank.stage is not None]
    return span(min(stages), max(stages)) if stages else "idle"


def stage_note(plan: Plan) -> str:
    """Return what the figures in the list of stages refer to."""
    if plan.mode == "generate":
        note = "times are for all tokens, tensors for the prompt"
        return note if plan.microbatches == 1 else f"{note}, of which one microbatch counts"
    return "times and tensors are for one microbatch"


def stage_rows(plan: Plan, most: int, most_modules: int) -> list[StageRow]:
    """Return at most `most` rows for the stages, each naming at most `most_modules` modules."""
    groups = [
        list(group) for _, group in groupby(range(plan.pp), lambda stage: _row_of(stage, plan.pp, most))
    ]
    paths_by_row = [tuple(path for index in group for path in plan.stages[index].modules) for group in groups]
    if len(groups) < plan.pp:
        paths_by_row = largest_modules(paths_by_row)
    rows = []
    for group, paths in zip(groups, paths_by_row):
        stages = [plan.stages[index] for index in group]
        seconds = max(
            stage.forward_seconds + stage.backward_seconds + stage.decode_seconds for stage in stages
        )
        cost = ("up to " if len(stages) > 1 else "") + format_seconds(seconds)
        if not plan.has_equal_widths:
            widths = [stage.tp for stage in stages]
            cost += f" on {span(min(widths), max(widths))} GPU{'s' * (max(widths) > 1)}"
        if recomputed := sum(stage.recomputed_blocks for stage in stages):
            cost += f", {recomputed}/{sum(stage.blocks for stage in stages)} recomputed"
        modules = fold_modules(paths, most_modules)
        rows.append(StageRow(span(group[0], group[-1]), modules, cost, _crossing(stages[-1].sends)))
    return rows


def _row_of(stage: int, stages: int, most: int) -> int:
    """Return a stage's row. If there are too many stages for a row each, an overview takes half as many."""
    return stage if stages <= most else stage * (most // 2) // stages


def _crossing(sends: Sequence[Crossing], most: int = 3) -> str:
    """Describe the tensors that cross a stage boundary, the largest first."""
    if not sends:
        return ""
    kinds = Counter((send.module, send.shape) for send in sorted(sends, key=lambda send: -send.nbytes))
    named = [
        (f"{count} x " if count > 1 else "") + f"{list(shape)} from {module or 'the model itself'}"
        for (module, shape), count in list(kinds.items())[:most]
    ]
    if rest := sum(list(kinds.values())[most:]):
        named.append(f"{rest} more")
    return f"{format_bytes(sum(send.nbytes for send in sends))}: {', '.join(named)}"


def layout_columns(plan: Plan) -> tuple[str, ...]:
    return ("", "tp", "pp", "dp", *_rare_columns(plan), "micro", "step", "sent", "peak", "why not")


def _rare_columns(plan: Plan) -> list[str]:
    """Return the degrees that are shown only if some layout has them."""
    layouts: list[Plan | Alternative] = [plan, *plan.alternatives]
    return ["cp"] * any(each.cp > 1 for each in layouts) + ["idle"] * any(each.idle for each in layouts)


def layout_rows(plan: Plan, most: int) -> list[tuple[str, ...]]:
    """Return this plan, the best runners-up and the even split, under `layout_columns`."""

    def row(label: str, layout: Plan | Alternative, peak_bytes: int, reason: str) -> tuple[str, ...]:
        tp = format_widths(layout.widths) if len(set(layout.widths)) > 1 else layout.tp
        rare = (getattr(layout, name) for name in _rare_columns(plan))
        degrees = map(str, (tp, layout.pp, layout.dp, *rare, layout.microbatches))
        costs = format_seconds(layout.step_seconds), format_bytes(layout.comm_bytes), format_bytes(peak_bytes)
        if layout is not plan and layout.schedule != plan.schedule:
            reason += f" ({layout.schedule})"
        return (label, *degrees, *costs, reason)

    if not plan.alternatives:
        return []
    others = [other for other in plan.alternatives if other.kind != "even-split"][:most]
    others += [other for other in plan.alternatives if other.kind == "even-split"]
    rows = [row("this plan", plan, max(rank.peak_bytes for rank in plan.ranks), "")]
    for other in others:
        reason = other.reason or ("" if other.fits else "does not fit")
        rows.append(row(other.kind.replace("even-split", "even split"), other, other.peak_bytes, reason))
    return rows
