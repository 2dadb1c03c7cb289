"""Which weights a tensor group shards, and each rank's ranges."""

import pytest
import transformers

from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.tensor_shards import apportion
from tests.search.spaces import space_of


@pytest.mark.parametrize(
    ("units", "capacities", "loads", "counts"),
    [
        (10, (1, 0.5, 0.5), (0, 0, 0), [5, 3, 2]),
        (4, (1, 1, 1), (7, 5, 6), [1, 2, 1]),
        (1, (0.3, 1), (0, 99), [0, 1]),
    ],
)
def test_apportion(units, capacities, loads, counts):
    assert apportion(units, capacities, loads) == counts


def llama_shards(tp, key_heads):
    llama = transformers.LlamaConfig(
        num_hidden_layers=1,
        hidden_size=128,
        intermediate_size=1000,
        vocab_size=300,
        num_attention_heads=8,
        num_key_value_heads=key_heads,
    )
    space, request = space_of(llama, gpus=tp, seq=16)
    shards = space.shards(ParallelConfig.uniform(request, tp, 1, 1, 1, 0)).weights
    return {name.split(".")[-2]: shard for name, shard in shards.items()}


def test_a_llama_is_sharded_as_in_megatron():
    shards = llama_shards(tp=2, key_heads=4)
    by_columns = ["embed_tokens", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"]
    dims = {name: shard.dim for name, shard in shards.items()}
    assert dims == dict.fromkeys(by_columns, 0) | {"o_proj": 1, "down_proj": 1}
    assert shards["q_proj"].ranges == shards["o_proj"].ranges == (((0, 64),), ((64, 128),))
    assert shards["up_proj"].ranges == shards["down_proj"].ranges
    assert shards["up_proj"].ranges == (((0, 504),), ((504, 1000),))  # 125 units of 8


def test_key_heads_are_copied_when_there_are_fewer_than_ranks():
    shards = llama_shards(tp=4, key_heads=2)
    assert shards["q_proj"].ranges == tuple(((start, start + 32),) for start in (0, 32, 64, 96))
    assert shards["k_proj"].ranges == (((0, 16),), ((0, 16),), ((16, 32),), ((16, 32),))
