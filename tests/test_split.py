"""Real architectures in one process: the unsplit model's numbers, from weights that are really split."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxshard
from tests.fuzz.trials import cut_anyhow
from tests.models import (
    SPECS,
    assert_near,
    assert_same_gradients,
    assert_same_outputs,
    batch,
    build,
    collectives,
    fullest_share,
    split,
)


@pytest.mark.parametrize("kind", SPECS)
def test_outputs_and_gradients(kind):
    model = build(kind)
    sharded = split(model, gpus=8, tp=4, pp=2, microbatches=2, mode="train", objective="memory")
    assert_same_outputs(sharded.eval(), model, batch(kind))
    assert_same_gradients(sharded, model, batch(kind, 3, labels=True))
    assert fullest_share(sharded, model) < (0.35 if kind != "resnet" else 0.7)


@pytest.mark.parametrize(
    ("kind", "per_layer"),
    [
        ("llama", 2),
        ("phi3", 2),
        ("gpt2", 2),
        ("bloom", 2),
        ("mixtral", 2),
        ("gptj", 1),
        ("falcon", 1),
        ("gpt_neox", 1),
    ],
)
def test_collectives_are_those_of_a_hand_written_split(kind, per_layer):
    """Fused projections too: a gather inside a block would show."""
    found = collectives(split(build(kind), gpus=3, tp=3).graphs[0])
    assert found[1:] == ["all_reduce"] * 2 * per_layer + ["all_gather"]


@pytest.mark.parametrize(("heads", "ranks"), [(14, 4), (7, 2), (16, 10)])
def test_heads_that_do_not_divide(heads, ranks):
    model = build("llama", hidden_size=4 * heads, num_attention_heads=heads, num_key_value_heads=heads)
    sharded = split(model, gpus=ranks, tp=ranks)
    assert_same_outputs(sharded, model, batch("llama"))
    shares = [
        len(graph.get_parameter("model.layers.0.self_attn.q_proj.weight")) / 4
        for graph in sharded.graphs.values()
    ]
    assert sum(shares) == heads and set(shares) == {heads // ranks, heads // ranks + 1}
    (finding,) = (each for each in sharded.plan.findings if each.kind == "uneven-heads")
    assert f"{heads} heads on {ranks} GPUs" in finding.message and "longer" in finding.message


def test_more_ranks_than_key_heads():
    model = build("llama")
    sharded = split(model, gpus=4, tp=4, mode="train")
    assert [
        len(g.get_parameter("model.layers.0.self_attn.k_proj.weight")) for g in sharded.graphs.values()
    ] == [8] * 4
    assert_same_gradients(sharded, model, batch("llama", labels=True), ordinary=True)
    assert sum(weight.numel() for weight in sharded.parameters()) == model.num_parameters()
    plans = (fxshard.plan(model, gpus=tp, tp=tp, mode="generate", seq=16) for tp in (2, 4))
    two, four = (sum(rank.memory.kv_cache for rank in plan.ranks) for plan in plans)
    assert four == 2 * two


@pytest.mark.parametrize("ranks", [2, 3])
def test_an_odd_vocabulary_shows_no_padding(ranks):
    model, ids = build("gpt2"), torch.tensor([[0, 50, 51, 100], [33, 34, 67, 68]])
    sharded = split(model, gpus=ranks, tp=ranks)
    assert sharded.plan.weights["transformer.wte.weight"].dim == 0
    assert_same_outputs(sharded, model, {"input_ids": ids})
    with pytest.raises(IndexError):
        sharded(input_ids=ids + 1)


def test_lengths_change():
    model = build("t5")
    sharded = split(model, gpus=6, tp=2, pp=3, microbatches=2)
    for shape in [(4, 8), (4, 13), (3, 5), (1, 2), (2, 1)]:
        assert_same_outputs(sharded, model, batch("t5", *shape))
    assert sharded._engine.programs.traced == 3


@pytest.mark.parametrize(
    ("kind", "stages", "name"), [("gpt2", 2, "transformer.wte.weight"), ("bart", 3, "model.shared.weight")]
)
def test_tied_weights_on_several_stages_stay_equal(kind, stages, name):
    model = build(kind)
    sharded = split(model, gpus=stages, pp=stages, mode="train")
    holders = [sharded.graphs[stage] for stage in set(sharded.plan.weights[name].stages)]
    assert len(holders) > 1
    for rank, graph in sharded.graphs.items():
        held = sum(weight.nbytes for weight in graph.parameters())
        assert held <= sharded.plan.ranks[rank].memory.weights <= held + 1024
    reference = assert_same_gradients(sharded, model, batch(kind, labels=True))
    for each in (sharded, reference):
        torch.optim.SGD(each.parameters(), lr=0.1, fused=True).step()
    assert_same_outputs(sharded.eval(), reference.eval(), batch(kind))
    assert all(torch.equal(graph.get_parameter(name), holders[0].get_parameter(name)) for graph in holders)


def test_equal_but_untied_tables_stay_untied():
    model = build("llama")
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    assert_same_gradients(split(model, gpus=2, pp=2, mode="train"), model, batch("llama", labels=True))


@pytest.mark.parametrize(
    ("width", "gpu", "dim"), [(72, "a100-80gb", 0), (768, "cpu", 1)], ids=["across", "inside"]
)
def test_experts_are_split_by_cost_and_routing_is_not_frozen(width, gpu, dim):
    """Whole experts take fewer launches. Where the work counts, waiting for the busiest rank costs more."""
    model = build("mixtral", intermediate_size=width)
    sharded = split(model, gpus=3, tp=3, mode="train", gpu=gpu, batch=256, microbatches=1)
    assert sharded.plan.weights["model.layers.0.mlp.experts.gate_up_proj"].dim == dim
    for token in (5, 77):
        assert_same_outputs(sharded, model, {"input_ids": torch.tensor([[token]])})
    assert_same_gradients(sharded, model, batch("mixtral", labels=True))


@pytest.mark.filterwarnings("error:This call's batch is not divided")
def test_the_balancing_loss_is_exact_in_microbatches():
    model = build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    sharded, padded = split(model, gpus=2, pp=2, microbatches=2, mode="train"), batch("mixtral", labels=True)
    assert "balancing-loss" in {finding.kind for finding in sharded.plan.findings}
    assert_same_gradients(sharded, model, padded, {key: padded[key] for key in ("input_ids", "labels")})


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 40), st.integers(1, 5), st.integers(1, 4))
def test_any_head_count_width_and_layout(key_heads, group, width, tp, pp):
    heads = key_heads * group
    model = build(
        "llama",
        hidden_size=4 * heads,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        intermediate_size=width,
    )
    assert_same_gradients(
        split(model, gpus=tp * pp, tp=tp, pp=pp, mode="train"), model, batch("llama", labels=True)
    )


@settings(max_examples=8)
@given(
    st.sampled_from(["gpt2", "llama", "t5"]),
    st.just((2, 2, 2)) | st.tuples(*[st.integers(1, 3)] * 3),
    st.randoms(),
)
def test_any_placement_gives_the_right_numbers(kind, widths, rng):
    """Cuts that no search would choose: any dimension, overlaps, stages out of order and of any widths."""
    model = build(kind)
    plan, weights = fxshard.plan(model, gpus=sum(widths), tp=widths, mode="train", seq=16), {}
    for name, placement in plan.weights.items():
        stages = tuple(rng.randrange(3) if rng.random() < 0.1 else s for s in placement.stages)
        weights[name] = cut_anyhow(rng, replace(placement, stages=stages), widths)
    assert_same_gradients(split(model, replace(plan, weights=weights)), model, batch(kind, labels=True))


def test_experts_between_widths_are_not_left_routed():
    """Both projections have the same experts at one width, but a stage of another lies between them."""
    model = build("mixtral", num_hidden_layers=1)
    plan = fxshard.plan(model, gpus=7, tp=(3, 1, 3), mode="train", seq=16)
    even = fxshard.plan(model, gpus=3, tp=3, mode="train", seq=16).weights
    later = ("experts.down_proj", "model.norm.weight", "lm_head.weight")
    weights = {name: replace(each, stages=(2 * name.endswith(later),)) for name, each in even.items()}
    assert weights["model.layers.0.mlp.experts.down_proj"].dim == 0
    assert_same_gradients(split(model, replace(plan, weights=weights)), model, batch("mixtral", labels=True))


def test_a_graph_without_collectives_runs_under_torch_compile():
    model, inputs = build("llama"), batch("llama")
    graph = split(model, gpus=1).graphs[0]
    feed = {
        "device": torch.device("cpu"),
        "size:batch": 4,
        "input:0": inputs["input_ids"],
        "input:1": inputs["attention_mask"],
    }
    args = [feed.get(node.meta["key"], 9) for node in graph.graph.find_nodes(op="placeholder")]
    with torch.no_grad():
        assert_near(
            torch.compile(graph, backend="aot_eager", fullgraph=True)(*args)[0], model(**inputs).logits
        )
