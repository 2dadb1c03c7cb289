"""What a user should know about the chosen plan."""

from collections import Counter
from collections.abc import Iterator

import torch

from fxshard.core import collectives
from fxshard.core.choices import DEFAULT_GPUS_PER_NODE
from fxshard.core.graph import aten, info, op_name
from fxshard.core.plan import Finding
from fxshard.core.units import format_bytes
from fxshard.passes.microbatch import BALANCING
from fxshard.passes.rules import rule_of
from fxshard.search.pricing import Priced, Pricer

_SPLIT_WITHOUT_A_RULE = (aten.reshape.default, aten.cross_entropy_loss.default)


def findings(pricer: Pricer, best: Priced) -> Iterator[Finding]:
    setting = best.setting
    divided = setting.microbatches * setting.dp > 1
    yield from (Finding(*note) for note in pricer.trace.notes if divided or note != BALANCING)
    yield from _heads(best)
    yield from _whole_ops(pricer, best)
    yield from _layout(pricer, best)


def _heads(best: Priced) -> Iterator[Finding]:
    tp = best.setting.tp
    kinds = {
        (d.axis.size, d.axis.group and d.axis.factor.size): d
        for d in best.lowered.shares.deals
        if d.axis.kind == "heads"
    }
    for (heads, key_heads), deal in kinds.items():
        if len(set(deal.shares)) > 1:
            shares = ", ".join(
                f"{n} with {share}" for share, n in sorted(Counter(deal.shares).items(), reverse=True)
            )
            slower = max(deal.shares) * tp / heads - 1
            yield Finding(
                "uneven-heads",
                f"{heads} heads on {tp} GPUs: {shares}. Attention takes {slower:.0%} longer than with "
                "even shares.",
            )
        if key_heads and any(share % (heads // key_heads) for share in deal.shares):
            yield Finding(
                "copied-key-heads",
                f"{key_heads} key heads serve {heads} query heads on {tp} GPUs, so some GPUs hold copies "
                "of one. The copies are budgeted, in the cache too, and their gradients are summed.",
            )


def _whole_ops(pricer: Pricer, best: Priced) -> Iterator[Finding]:
    places: dict[str, str] = {}
    unruled = {
        n.target for n in pricer.subject.trace.graph.nodes if n.op == "call_function" and not rule_of(n)
    }
    for node in best.lowered.profile.gaps.nodes:
        for user in node.users if node.target is collectives.all_gather else ():
            if user.target in unruled and user.target not in _SPLIT_WITHOUT_A_RULE:
                places.setdefault(op_name(user.target), info(user).module or "the model")
    for name, module in places.items():
        yield Finding(
            "no-rule", f"{name}, as in {module}, has no rule for splitting: it runs whole, after a gather."
        )
    held, tp = best.lowered.holdings.nbytes, best.setting.tp
    total = sum(weight.nbytes({}) for weight in pricer.subject.weights.values())
    whole = sum(
        row[0] for row, name in zip(held, pricer.subject.weights) if name not in best.lowered.shares.weights
    )
    if tp > 1 and whole > total / 4:
        yield Finding(
            "whole-weights", f"{whole / total:.0%} of the weights are whole on every GPU of a tensor group."
        )


def _layout(pricer: Pricer, best: Priced) -> Iterator[Finding]:
    setting, weights = best.setting, pricer.subject.weights
    request = setting.request
    work, cluster = request.workload, request.cluster
    if pricer.coupling and work.batch > 1:
        yield Finding(
            "coupled-rows", f"The batch is not divided (microbatches=1, dp=1), because {pricer.coupling}."
        )
    if work.mode == "generate" and (setting.dp > 1 or (request.pins.microbatches or 1) > 1):
        yield Finding(
            "undivided-batch", "generate() does not divide its batch: replicas and microbatches gain nothing."
        )
    if work.mode == "train" and work.optimizer == "adafactor" and setting.tp > 1:
        yield Finding(
            "adafactor", "Adafactor's update of a sliced weight differs from that of the whole. Use tp=1."
        )
    if cluster.gpus > cluster.gpus_per_node and cluster.gpus_per_node % setting.tp:
        yield Finding(
            "slow-link",
            f"A tensor group of {setting.tp} spans nodes of {cluster.gpus_per_node}, so it is priced on "
            "the network. If these GPUs share a machine, say so with --gpus-per-node.",
        )
    elif cluster.gpus_per_node == DEFAULT_GPUS_PER_NODE < cluster.gpus < 2 * DEFAULT_GPUS_PER_NODE:
        yield Finding(
            "two-nodes",
            f"{cluster.gpus} GPUs are taken as nodes of {cluster.gpus_per_node} and "
            f"{cluster.gpus - cluster.gpus_per_node}, which limits tensor groups. If they share a machine, "
            f"pass --gpus-per-node {cluster.gpus}.",
        )
    in_bfloat16 = work.autocast == "bfloat16" or any(w.dtype == torch.bfloat16 for w in weights.values())
    if in_bfloat16 and cluster.gpu.bf16_flops_per_s is None:
        yield Finding(
            "no-bfloat16", f"{cluster.gpu.name} has no bfloat16 units; --dtype float16 would be faster."
        )
    for name, anchors in best.lowered.uses.items():
        stages = {sum(cut <= k for cut in best.cuts) for k in anchors}
        if len(stages) > 1 and weights[name].nbytes({}) > best.peaks.max() / 100:
            size = format_bytes(weights[name].nbytes({}))
            yield Finding(
                "tied-weights", f"{name} ({size}) is used on {len(stages)} stages; each holds a copy."
            )
