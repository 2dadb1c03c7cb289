"""Pricing one node of each set of like ones gives what pricing every node gives."""

import numpy as np
import pytest
import torch
import transformers

from fxshard.cost_model.like_nodes import like_nodes
from fxshard.cost_model.node_costs import like_costs
from fxshard.cost_model.parallel_config import ParallelConfig
from tests.search.spaces import space_of


@pytest.mark.parametrize("executor", ["torchrun", "one-process"])
def test_repeated_layers_are_priced_once_and_cost_the_same(executor):
    """Three ranks divide the heads and the experts unevenly, and in another way in each layer."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=4, num_local_experts=8, vocab_size=128)
    with torch.device("meta"):
        mixture = transformers.MixtralForCausalLM(config)
    options = {"gpus": 6, "gpu": "v100-32gb", "mode": "train", "batch": 4, "seq": 16, "executor": executor}
    space, request = space_of(mixture, **options)
    for whole_experts, expert_parallel in (False, False), (True, True):
        layout = ParallelConfig(
            request, (3,), 2, 1, 0, whole_experts=whole_experts, expert_parallel=expert_parallel
        )
        model = space.cost_model(layout)
        graph = model.graph
        apart = like_nodes(graph, mark=graph.positions)
        assert 2 * len(like_nodes(graph).first) < len(apart.first) == len(graph.nodes)
        expected = like_costs(apart, model.sizes(layout), layout).by_position(graph, apart)
        for name, found in vars(model.node_costs(layout)).items():
            wanted = getattr(expected, name)
            np.testing.assert_allclose(*(each[:3] if name == "times" else each for each in (found, wanted)))
