"""Plans for models that are only configs."""

import itertools
import shlex

import pytest
import transformers

import fxshard
from fxshard.core.ranges import count

GIB = 2**30


def config(layers=8, hidden=1024, vocab=8000, heads=16, **more):
    return transformers.LlamaConfig(
        num_hidden_layers=layers, hidden_size=hidden, intermediate_size=3 * hidden, vocab_size=vocab,
        num_attention_heads=heads, **more,
    )  # fmt: skip


def kinds(plan):
    return {finding.kind for finding in plan.findings}


def even_split(plan):
    (even,) = (each for each in plan.alternatives if each.kind == "even-split")
    return even


def test_a_vocabulary_that_outweighs_the_layers_gets_stages_to_itself():
    """The rows are so short that the even split's loss does not run in chunks."""
    options = {"gpus": 4, "pp": 4, "mode": "train", "seq": 64, "objective": "memory", "gpu": "cpu"}
    plan = fxshard.plan(config(14, 256, 120_000), **options)
    assert not any("layers" in name for name in plan.stages[-1].modules)
    assert even_split(plan).peak_bytes > 1.5 * max(rank.peak_bytes for rank in plan.ranks)


@pytest.mark.parametrize("degree", ["tp", "pp"])
@pytest.mark.parametrize("limits", [(24, 8, 8), (8, 24, 8), (8, 8, 24)], ids=str)
def test_shares_follow_the_limits(limits, degree):
    plan = fxshard.plan(
        config(8, 8192, heads=64), gpus=3, memory=[n * GIB for n in limits], batch=1, seq=64, **{degree: 3}
    )
    weights = [rank.memory.weights for rank in plan.ranks]
    assert plan.fits and weights[limits.index(24)] > 0.5 * sum(weights)


def test_remainders_are_spread():
    plan = fxshard.plan(config(10), gpus=10, tp=10)
    heads = [
        sum(count(p.ranges[t]) // 64 for name, p in plan.weights.items() if "q_proj" in name)
        for t in range(10)
    ]
    assert max(heads) - min(heads) <= 2 and sum(heads) == 160


def test_recomputation_is_only_as_much_as_memory_demands():
    options = {"gpus": 1, "gpu": "cpu", "mode": "train", "microbatches": 1, "seq": 1024, "headroom": 0}
    full, none = (
        fxshard.plan(config(), recompute=each, **options).ranks[0].peak_bytes for each in ("full", "none")
    )
    plans = [
        fxshard.plan(config(), memory=int(full + share * (none - full)), **options)
        for share in (1, 0.7, 0.3, 0)
    ]
    for roomy, tight in itertools.pairwise(plans):
        assert len(roomy.recomputed) < len(tight.recomputed) and roomy.step_seconds < tight.step_seconds
    assert plans[0].recomputed == ()


def test_no_pinned_layout_beats_the_search():
    options = {"gpus": 4, "gpu": "t4", "mode": "train", "batch": 8, "seq": 256}
    pinned = [
        fxshard.plan(config(4), tp=tp, pp=pp, objective="time", **options)
        for tp, pp in [(1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (4, 1)]
    ]
    fastest, quiet = (
        fxshard.plan(config(4), objective="time", **options),
        fxshard.plan(config(4), slack=1, **options),
    )
    assert fastest.step_seconds == pytest.approx(min(plan.step_seconds for plan in pinned))
    assert quiet.comm_bytes <= fastest.comm_bytes and quiet.step_seconds <= 2 * fastest.step_seconds


@pytest.mark.parametrize("workload", [{"mode": "train"}, {"mode": "train", "loop": "backward"}, {}], ids=str)
def test_no_pinned_microbatch_count_beats_the_search(workload):
    options = {"gpus": 4, "pp": 4, "gpu": "t4", "batch": 8, "seq": 128, "objective": "time", **workload}
    pinned = [fxshard.plan(config(3), microbatches=count, **options) for count in (1, 2, 3, 4, 8)]
    assert fxshard.plan(config(3), **options).step_seconds == min(plan.step_seconds for plan in pinned)


def test_no_slack_gives_the_fastest_time():
    options = {"gpus": 4, "gpu": "t4", "mode": "train", "batch": 8, "seq": 128}
    fastest = fxshard.plan(config(3), objective="time", **options)
    assert fxshard.plan(config(3), slack=0, **options).step_seconds == pytest.approx(fastest.step_seconds)


@pytest.mark.parametrize(("memory", "least"), [("10kB", 1), ("500MiB", 4)])
def test_when_nothing_fits_all_advice_does(memory, least):
    options = {"gpus": 2, "gpu": "cpu", "mode": "train", "memory": memory, "seq": 512, "microbatches": 1}
    with pytest.raises(fxshard.DoesNotFit, match=r"needs .* and has") as refusal:
        fxshard.plan(config(4, 768, heads=12), **options)
    advice = refusal.value.plan.advice
    assert len(advice) >= least
    assert list(advice) == sorted(advice, key=lambda each: each.changes_numbers)
    for each in advice:
        words = shlex.split(each.flags)
        changes = {flag[2:]: value for flag, value in zip(words[::2], words[1::2])}
        assert fxshard.plan(config(4, 768, heads=12), **options | changes).fits
        if each.message in ("the fewest GPUs", "the largest batch"):
            ((name, value),) = changes.items()
            with pytest.raises(fxshard.DoesNotFit):
                fxshard.plan(
                    config(4, 768, heads=12), **options | {name: int(value) + (1 if name == "batch" else -1)}
                )


def test_fewer_gpus_would_do_on_a_slow_link():
    assert "fewer-gpus" in kinds(fxshard.plan(config(), gpus=4, gpu="t4", batch=1, seq=16))
    assert "fewer-gpus" not in kinds(fxshard.plan(config(), gpus=4, batch=64, seq=1024))


def test_the_cache_is_in_the_plan():
    options = {"gpus": 2, "gpu": "cpu", "memory": "320MiB", "batch": 8, "seq": 16}
    assert fxshard.plan(config(), **options).fits
    with pytest.raises(fxshard.DoesNotFit) as refusal:
        fxshard.plan(config(), mode="generate", new_tokens=240, beams=3, **options)
    assert sum(rank.memory.kv_cache for rank in refusal.value.plan.ranks) == 8 * 3 * 256 * 8 * 2 * 1024 * 4


def test_the_longest_context_is_the_last_that_fits():
    layout = {"gpus": 2, "tp": 2, "microbatches": 1}
    options = layout | {"gpu": "cpu", "memory": "400MiB", "mode": "generate", "seq": 16}
    figures = fxshard.plan(config(), **options).generation
    assert figures.first_token_seconds > 0 and figures.tokens_per_second > 0
    assert fxshard.plan(config(), new_tokens=figures.longest_context - 16, **options).fits
    with pytest.raises(fxshard.DoesNotFit):
        fxshard.plan(config(), new_tokens=figures.longest_context - 15, **options)


def test_tensor_groups_stay_inside_a_node():
    assert fxshard.plan(config(), gpus=12, gpus_per_node=4, batch=1, objective="time").tp in (1, 2, 4)
    assert "slow-link" in kinds(fxshard.plan(config(), gpus=12, gpus_per_node=4, tp=6))


def test_adafactor_keeps_weights_whole():
    options = {"gpus": 4, "mode": "train", "optimizer": "adafactor", "batch": 1}
    assert fxshard.plan(config(), **options).tp == 1
    assert "adafactor" in kinds(fxshard.plan(config(), tp=2, **options))


def test_only_active_experts_count_as_compute():
    def seconds(experts, active):
        mixtral = transformers.MixtralConfig(
            num_hidden_layers=1, vocab_size=64, num_local_experts=experts, num_experts_per_tok=active
        )
        return fxshard.plan(mixtral, gpus=1, seq=2048).step_seconds

    assert seconds(16, 2) < 1.05 * seconds(4, 2) and seconds(4, 4) > 1.5 * seconds(4, 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpus": 64, "pp": 64}, "at most"),
        ({"gpus": 1, "mode": "generate", "task": "classify"}, "generate"),
    ],
)
def test_impossible_requests(options, words):
    with pytest.raises(fxshard.FxshardError, match=words):
        fxshard.plan(config(1), **options)


def test_the_even_split_makes_replicas_of_spare_gpus():
    with pytest.raises(fxshard.DoesNotFit) as refusal:
        fxshard.plan(config(4), gpus=12, memory="10x80GiB,1MiB,80GiB", batch=6)
    even = even_split(refusal.value.plan)
    assert (even.pp, even.dp) == (4, 3)
    assert even.reason.startswith("GPU 10 is")


def test_ten_gpus_are_asked_whether_they_share_a_machine():
    assert "two-nodes" in kinds(fxshard.plan(config(), gpus=10))
    assert "two-nodes" not in kinds(fxshard.plan(config(), gpus=10, gpus_per_node=10))


def test_equally_fast_cuts_are_even():
    plan = fxshard.plan(config(16), gpus=4, pp=4, batch=1, objective="time")
    weights = [rank.memory.weights for rank in plan.ranks]
    assert max(weights) < 1.5 * min(weights)
