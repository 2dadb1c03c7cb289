"""Runs four ranks on simulated devices under torchrun's agent, and pickles their logs to a file.

The ranks are forked, so that torch and transformers are imported once.
"""

import copy
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import fxshard.api
import fxshard.runtime.build  # noqa: F401
from fxshard.runtime.torchrun import pieces
from tests.devices import backend
from tests.devices.nccl_rules import logging_operations
from tests.devices.streams import with_streams
from tests.distributed.any_count import assert_tower_trains, tower_plan
from tests.distributed.backward_passes import Tower
from tests.distributed.kept_weights import assert_trains_alike, kept_towers
from tests.models import assert_near, batch, build, split
from tests.small_modules import rows

RANKS = 4
MODEL = build("gpt2")  # its embedding is tied, and so lies on two stages


def on_devices(model=MODEL, **options):
    return split(model, devices=backend.devices(RANKS), gpu="a100-80gb", **options)


def assert_same_loss(sharded, inputs):
    assert_near(sharded.train().train_step(**inputs).cpu(), MODEL(**inputs).loss.detach())


def stages_and_replicas_train():
    sharded = on_devices(mode="train", pp=2, dp=2, microbatches=2, zero=1)
    assert_same_loss(sharded, batch("gpt2", rows=5, labels=True))
    sharded.clip_grad_norm_(1.0)
    sharded.make_optimizer(torch.optim.AdamW).step()


def four_stages_train():
    sharded = on_devices(mode="train", pp=4, microbatches=3)
    assert_same_loss(sharded, batch("gpt2", labels=True))


def calls_feed_each_other():
    """An input that requires grad is on the CPU. A step's gradient also reaches an earlier call."""
    sharded, ids = (
        on_devices(mode="train", loop="backward", pp=2, dp=2, microbatches=2),
        batch("gpt2")["input_ids"],
    )
    reference = copy.deepcopy(MODEL)
    for model in (sharded.train(), reference):
        model(inputs_embeds=model.transformer.wte(ids).cpu()).logits.square().mean().backward()
    sharded.train_step(inputs_embeds=sharded.transformer.wte(ids), labels=ids)
    reference(ids, labels=ids).loss.backward()
    assert_near(sharded.full_gradients()["transformer.wte.weight"], reference.transformer.wte.weight.grad)


def tensor_groups_and_stages_generate():
    sharded, prompt = on_devices(mode="generate", tp=2, pp=2), batch("gpt2")
    settings = {"max_new_tokens": 3, "num_beams": 2}
    assert sharded.generate(**prompt, **settings).tolist() == MODEL.generate(**prompt, **settings).tolist()


def divided_and_offloaded_weights_train():
    with with_streams() as streams, mock.patch.object(pieces, "backend_for", return_value="nccl"):
        sharded, model = kept_towers(backend.devices(RANKS), gpu="a100-80gb", pp=2, dp=2)
        assert_trains_alike(sharded, model)
        sharded(rows())["loss"].backward()
        assert streams.uploaded_bytes and streams.host_is_free_to_write()


def zero_1_steps_weights_on_the_host():
    model = Tower()
    sharded = on_devices(model, mode="train", example_inputs=(rows(),), tp=2, dp=2, zero=1, offload="full")
    assert_trains_alike(sharded.train(), model)


def working_copies_are_gathered_after_a_change():
    model = Tower()
    sharded = on_devices(model, mode="train", example_inputs=(rows(),), dp=RANKS, zero=2).train()

    def gathers_of_a_step():
        with mock.patch.object(
            pieces.Gather, "start", autospec=True, side_effect=pieces.Gather.start
        ) as start:
            assert_near(sharded.train_step(rows()).cpu(), model(rows())["loss"].detach())
        return start.call_count

    assert gathers_of_a_step() > 0
    assert gathers_of_a_step() == 0
    if dist.get_rank() == 1:
        sharded.get_parameter("first.0.weight").data.zero_()
    model.load_state_dict(sharded.full_state_dict())
    assert gathers_of_a_step() > 0


def widths_train_beside_an_idle_rank():
    assert_tower_trains(tower_plan((2, 1), idle_ranks=(1,), gpu="a100-80gb"), backend.devices(RANKS))


SCENARIOS = (
    widths_train_beside_an_idle_rank,
    divided_and_offloaded_weights_train,
    zero_1_steps_weights_on_the_host,
    working_copies_are_gathered_after_a_change,
    stages_and_replicas_train,
    four_stages_train,
    calls_feed_each_other,
    tensor_groups_and_stages_generate,
)


def run_rank():
    backend.install()
    with logging_operations() as steps:
        for scenario in SCENARIOS:
            scenario()
    dist.barrier()
    return steps


if __name__ == "__main__":
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=RANKS,
        run_id="logged",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",
    )
    logs = elastic_launch(config, run_rank)()
    Path(sys.argv[1]).write_bytes(pickle.dumps([logs[rank] for rank in range(RANKS)]))
