"""What each rank of a job runs: scenarios.py FOLDER NAME... Starting ranks is slow, so a job runs several."""

import copy
import ctypes
import gc
import os
import pickle
import re
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fxshard
from benchmarks.memory import measure, proc_counter
from fxshard.runtime.checkpoint import pretrained
from fxshard.runtime.torchrun import groups, watchdog
from tests.devices import backend
from tests.devices.activity import recording
from tests.distributed import backward_passes, module_tree
from tests.distributed.any_count import resuming_across_widths  # noqa: F401
from tests.distributed.chunked_runs import a_loss_in_chunks  # noqa: F401
from tests.distributed.compiling import one_compiled_graph  # noqa: F401
from tests.distributed.context_groups import context_groups_divide_the_batch, fewer_heads_than_ranks  # noqa: F401
from tests.distributed.expert_parallel import divided_experts, experts_for_one_prompt  # noqa: F401
from tests.distributed.images import rows_with_and_without_images  # noqa: F401
from tests.distributed.kept_weights import (  # noqa: F401
    collectives_of_pieces,
    every_keeping,
    quantised_pieces,
    replicas_that_save_differently,
)
from tests.distributed.mixed_gpus import more_heads_and_rows, stages_with_their_own_shards  # noqa: F401
from tests.distributed.overlap import collectives_overlap, gradients_keep_their_memory  # noqa: F401
from tests.distributed.saving import saving  # noqa: F401
from tests.distributed.saving_kept_weights import saving_kept_weights  # noqa: F401
from tests.distributed.schedules import fuller_schedules, memory_of_fuller_schedules  # noqa: F401
from tests.distributed.sequence_parallel import shares_of_positions  # noqa: F401
from tests.frontend.test_autograd_habits import FUNCTIONS, Model
from tests.fuzz.trials import in_float64, trial
from tests.models import assert_near, assert_same_gradients, assert_same_outputs, batch, build, split
from tests.op_cases import CASES, check_case
from tests.runtime.test_divided_generation import assert_rows_move
from tests.runtime.test_generation import GREEDY, SEARCHES, assert_same_tokens, prompts
from tests.runtime.test_repeated_step import logits_of
from tests.runtime.test_training import Dropping
from tests.small_modules import Small, assert_same_calls, compiled, rows

RANK = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
PIPELINES = [{"tp": (2, 1), "idle": 1}, {"pp": 2, "dp": 2}]


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def op_rules(folder):
    for i, name in enumerate(CASES):
        check_case(name, ["one empty", "overlapping"][i % 2])


def training(folder):
    for kind, layout in [("falcon", {"tp": 2, "pp": 2}), ("t5", {"pp": 4}), ("gpt2", {"pp": 2, "dp": 2})]:
        model = build(kind)
        sharded = split(model, mode="train", microbatches=2, recompute="full", **layout)
        assert_same_outputs(sharded, model, batch(kind, 5))
        reference = assert_same_gradients(sharded, model, *(batch(kind, n, labels=True) for n in (5, 1)))
        assert_near(sharded.clip_grad_norm_(1.0), torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0))
    assert_same_gradients(sharded, model, batch(kind, 5, labels=True), ordinary=True)


def experts(folder):
    model = build("mixtral")
    sharded = split(model, mode="train", tp=2, pp=2, microbatches=2)
    assert_same_outputs(sharded, model, batch("mixtral", 5))
    assert_same_gradients(sharded, model, batch("mixtral", 5, labels=True))


def own_backward(folder):
    model = Model(FUNCTIONS["clips large gradients"])
    x = torch.ones(4, 8)
    sharded = split(model, tp=4, mode="train", example_inputs=(x,)).train()
    sharded.train_step(x)
    model(x).backward()
    for name, grad in sharded.full_gradients().items():
        assert_near(grad, model.get_parameter(name).grad)
    replicated = split(Model(lambda self, h: h), tp=2, dp=2, mode="train", example_inputs=(x,)).train()
    replicated.middle.function = model.middle.function  # with which no replicas would have been planned
    with pytest.warns(fxshard.FxshardWarning) as caught:
        replicated.train_step(x)
    assert any("Every replica repeats this call" in str(each.message) for each in caught)


def nodes(folder):
    """Started as two nodes of two."""
    plan = fxshard.compile(build("llama"), batch=1, seq=64, objective="memory").plan
    assert plan.request.cluster.gpus_per_node == 2 and plan.tp <= 2


def ordinary_loop(folder):
    model = build("falcon")
    sharded = split(model, mode="train", loop="backward", tp=2)
    assert_same_gradients(sharded, model, *(batch("falcon", n, labels=True) for n in (3, 1)), ordinary=True)


def outside_losses(folder):
    for layout in PIPELINES:
        backward_passes.check_all(layout)


def losses_through_a_cache(folder):
    backward_passes.through_a_cache({"tp": 2, "pp": 2})


def whole_and_thawed_weights(folder):
    for layout in PIPELINES:
        module_tree.whole_weights(layout)
        module_tree.thawed_weights(layout)


def hooks_and_adapters(folder):
    for layout in PIPELINES:
        module_tree.hooks(layout)
        module_tree.adapters(layout)


def frozen_stages(folder):
    config = peft.LoraConfig(
        r=2, target_modules=["down_proj"], layers_to_transform=[1], init_lora_weights=False
    )
    model = peft.get_peft_model(build("llama"), config)
    sharded = split(model, mode="train", pp=2, dp=2, zero=1)
    assert_same_gradients(sharded, model, batch("llama", labels=True))
    sharded.make_optimizer(torch.optim.AdamW).step()


def dropout(folder):
    model = Dropping()
    torch.manual_seed(RANK)
    x = torch.ones(4, 64)
    shared, through_both_ranks, own = split(model, tp=2, dp=2, example_inputs=(x,))(x)
    assert torch.equal(shared, through_both_ranks) and not torch.equal(shared[:2], shared[2:])
    assert not torch.equal(own[:, :32], own[:, 32:])
    assert all(torch.equal(each, shared) for each in from_all(shared.detach()))


def zero_saving_and_resuming(folder):
    model, inputs = build("gpt2"), batch("gpt2", labels=True)
    first, second = (
        split(model, mode="train", pp=2, dp=2, zero=1).train(),
        split(model, mode="train", tp=4).train(),
    )
    settings = {"lr": 1e-2, "eps": 1e-4}
    optimizers = [each.make_optimizer(torch.optim.AdamW, **settings) for each in (first, second)]
    plain = torch.optim.AdamW(model.train().parameters(), **settings)

    def step(each, optimizer):
        each.train_step(**inputs) if each is not model else each(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(first, optimizers[0])
    state = sum(x.nbytes for entry in optimizers[0].optim.state.values() for x in entry.values())
    assert state < 0.75 * 2 * sum(weight.nbytes for weight in first.parameters())
    first.save_checkpoint(folder / "resume", optimizers[0])
    second.load_checkpoint(folder / "resume", optimizers[1])
    for pair in [*zip((first, second), optimizers), (model, plain), (model, plain)]:
        step(*pair)
    second.save_pretrained(folder / "out")
    for state in (first.full_state_dict(), type(model).from_pretrained(folder / "out").state_dict()):
        torch.testing.assert_close(dict(state), dict(model.state_dict()), atol=2e-4, rtol=0)
    with pytest.raises(fxshard.FxshardError, match="Can't save"):
        second.save_pretrained(folder / "out" / "config.json")


def generation(folder):
    model, inputs = build("llama"), prompts("llama", (1, 4, 9))
    sharded = split(model, mode="generate", tp=2, pp=2)
    for search in SEARCHES[:2]:
        assert_same_tokens(sharded, model, **inputs, **search)
    torch.manual_seed(RANK)
    stop = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(12 + RANK)])
    samples = from_all(
        sharded.generate(**inputs, do_sample=True, max_new_tokens=9, stopping_criteria=stop).tolist()
    )
    assert samples == samples[:1] * 4 and len(samples[0][0]) == 12
    module_tree.steered_generation(sharded, model)


def writes_between_tokens(folder):
    """A tensor group follows them. Replicas that gather their working copies say that they don't."""

    def edited(model):
        def double_the_weights(tokens, scores):
            for weight in model.parameters() if tokens.shape[1] == 7 else ():
                weight.mul_(2)
            return scores

        return logits_of(model, 5, logits_processor=[double_the_weights])

    assert_near(edited(split(build("llama"), mode="generate", tp=2)), edited(build("llama")))
    divided = split(build("llama"), mode="train", dp=2, zero=2, batch=2).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxshard.FxshardWarning)
        assert_near(logits_of(divided, 5), logits_of(build("llama"), 5))
    with pytest.warns(fxshard.FxshardWarning, match="may have changed during generate"):
        edited(divided)


class Streamer(list):
    put, end = list.append, list.reverse


def tokens_follow_the_first_rank(folder):
    """The second rank prefers other tokens, as it might after a tie."""
    model, inputs = build("llama", num_hidden_layers=1), prompts("llama", (4, 9))
    sharded = split(model, mode="generate", dp=2)
    own_taste = {"logits_processor": [lambda tokens, scores: scores.roll(RANK, -1)]}
    searches = [inputs | search for search in SEARCHES]
    searches.append(
        {"input_ids": torch.tensor([[5, 6, 7, 5, 6]]), "prompt_lookup_num_tokens": 2, "max_new_tokens": 4}
    )
    for search in searches:
        torch.manual_seed(0)
        wanted = model.generate(**search)
        torch.manual_seed(RANK)
        assert torch.equal(sharded.generate(**search, **own_taste), wanted)
    assert_rows_move(sharded, model)
    cache = sharded.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True).past_key_values
    with pytest.raises(fxshard.FxshardError, match=r"disagree on the rows: \[1, 1\] against \[0, 0\]"):
        cache.batch_select_indices(torch.tensor([RANK, RANK]))
    streamed, wanted = Streamer(), Streamer()
    sharded.generate(**searches[0], **own_taste, streamer=streamed)
    model.generate(**searches[0], streamer=wanted)
    torch.testing.assert_close(streamed, wanted)
    with pytest.raises(fxshard.FxshardError, match=r"Rank 1 .* generate"):
        sharded.generate(inputs["input_ids"] + RANK, max_new_tokens=2)


class NoisyKernel(TorchDispatchMode):
    """Gives each rank another gradient of a sigmoid, as a kernel does that adds in no fixed order."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result * (1 + RANK / 1000) if op is torch.ops.aten.sigmoid_backward.default else result


def whole_weights_stay_alike(folder):
    """Three ranks, whose mean would not be exact."""
    model = Small(lambda self, x: (self.mlp(x).softmax(-1) * self.gain).sigmoid().sum())
    model.gain = nn.Parameter(torch.ones(()))
    sharded = compiled(model, tp=3)

    def gradient_after(step):
        sharded.zero_grad()
        with NoisyKernel():
            step(rows())
        return sharded.get_parameter("gain").grad

    for step in (sharded.train_step, lambda x: sharded(x).backward()):
        step(rows())
        with mock.patch.object(sharded._engine.backend.gradient_sync, "_whole", ()):
            apart = from_all(gradient_after(step))
        assert apart[0] != apart[1] and gradient_after(step) == apart[0]


def overflow_on_one_rank(folder):
    sharded = compiled(Small(lambda self, x: self.mlp(x).sum()), tp=2, pp=2)
    scaler, optimizer = torch.amp.GradScaler("cpu", 256.0), torch.optim.SGD(sharded.parameters(), lr=0.1)
    sharded.train_step(rows(), scaler=scaler)
    if RANK == 3:
        next(sharded.parameters()).grad.fill_(torch.inf)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 128
    torch.testing.assert_close(sharded.full_state_dict(), dict(Small().state_dict()), rtol=0, atol=0)


def master_weights_under_zero(folder):
    """ZeRO-1 changes no bit, and neither does a checkpoint between two steps."""
    model, x, states = Small(lambda self, x: self.mlp(x).sum()).bfloat16(), rows().bfloat16(), []
    for zero in (0, 1):
        sharded = compiled(model, x, tp=2, dp=2, zero=zero, master_weights=True)
        optimizer = sharded.make_optimizer(torch.optim.AdamW, lr=1e-3)
        for _ in range(6):
            sharded.train_step(x)
            optimizer.step()
            optimizer.zero_grad()
            if zero:
                sharded.save_checkpoint(folder / "master", optimizer)
                optimizer = sharded.make_optimizer(torch.optim.AdamW, lr=1e-3)
                sharded.load_checkpoint(folder / "master", optimizer)
        states.append(sharded.full_state_dict())
    assert {state["master_weight"].dtype for state in optimizer.optim.state.values()} == {torch.float32}
    torch.testing.assert_close(*states, rtol=0, atol=0)


def sockets():
    return sum(os.path.realpath(file).count("socket:") for file in Path("/proc/self/fd").iterdir())


def with_tied_ends():
    return Small(lambda self, x: nn.functional.linear(self.mlp(self.mlp(x).softmax(-1)), self.mlp[0].weight))


def one_set_of_connections(folder):
    first = compiled(with_tied_ends(), tp=2, pp=2)._engine.backend
    assert first.groups.holders[0, 1] is first.groups.pipeline
    before = sockets(), dist.get_pg_count(), threading.active_count()
    second = compiled(Small(), tp=2, pp=2)._engine.backend
    assert (sockets(), dist.get_pg_count(), threading.active_count()) == before
    assert second.world.control is first.world.control
    unused = first.world.peers.group([1, 2, 3], "cpu")
    assert sockets() <= before[0] + (unused is not None)  # the one on which it listens
    sharded = compiled(Small(), tp=2, pp=2)
    with pytest.raises(fxshard.FxshardError, match=r"different calls.*full_state_dict"):
        sharded.full_state_dict() if RANK == 0 else sharded(rows())


def as_on_nccl(folder):
    """Takes the paths for a backend that is not gloo, over gloo."""
    model, used = with_tied_ends(), set()

    def noting(function, facts):
        def noted(*args, **kwargs):
            used.update(facts(*args, **kwargs))
            return function(*args, **kwargs)

        return mock.patch.object(dist, function.__name__, noted)

    with (
        mock.patch.object(groups, "backend_for", return_value="nccl"),
        mock.patch.object(groups, "WARM_UP_BYTES", (16, 1024)),
    ):
        with (
            noting(dist.all_reduce, lambda x, group: [(group, x.nbytes)]),
            noting(dist.batch_isend_irecv, lambda ops: [(op.peer, op.op, op.tensor.nbytes) for op in ops]),
            mock.patch("fxshard.runtime.backends.distributed.ParameterStore", side_effect=MemoryError),
            pytest.raises(MemoryError),
        ):
            compiled(model, pp=2, dp=2)
        own = compiled(model, pp=2, dp=2)._engine.backend.groups
        by_sum, by_broadcast = torch.tensor([[7 + RANK, 255]] * 2, dtype=torch.uint8)
        own.copy_from_first_rank(by_sum)
    own.copy_from_first_rank(by_broadcast)
    assert by_sum.tolist() == by_broadcast.tolist() == [7, 255]
    assert used == {
        *(
            (group, nbytes)
            for group in (own.pipeline, own.replicas, own.holders[0, 1])
            for nbytes in (16, 1024)
        ),
        *((RANK ^ 1, op, nbytes) for op in (dist.isend, dist.irecv) for nbytes in (8, 512)),
    }


def on_simulated_devices(folder):
    """The last of its job, since the device type stays."""
    backend.install()
    model = build("llama", num_hidden_layers=1)
    sharded = split(model, mode="train", pp=2, devices=["sim"], gpu="a100-80gb")
    assert sharded.device == torch.device("sim", RANK)

    def costs_of(action):
        """Return the waits for the device, and how often the ranks met."""
        action()
        watchdog = sharded._engine.backend.watchdog
        before = watchdog.position
        with recording() as activity, mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
            action()
        assert all(
            call.kwargs["group"] is not sharded._engine.backend.world.control
            for call in gather.call_args_list
        )
        return activity.wait_lines(), watchdog.position - before

    ids = batch("llama")["input_ids"]
    for x, waits in [(ids, 0), (ids.to(sharded.device), 1)]:
        inputs = {"input_ids": x, "labels": x.clone()}
        lines, meetings = costs_of(lambda: (sharded.train_step(**inputs), sharded.clip_grad_norm_(1.0)))  # noqa: B023
        assert (lines.total(), meetings) == (waits, 3), lines
    prompt = {key: x.to(sharded.device) for key, x in prompts("llama", (4, 9)).items()}
    assert (
        sharded.generate(**prompt, **GREEDY).tolist()
        == model.generate(**prompts("llama", (4, 9)), **GREEDY).tolist()
    )

    def costs_of_a_token(each):
        short, long = (
            costs_of(lambda n=n: each.generate(**prompt, min_new_tokens=n, max_new_tokens=n)) for n in (3, 4)
        )
        return long[0] - short[0], long[1] - short[1]

    (lines, meetings), (plain_lines, _) = map(costs_of_a_token, (sharded, model.to(sharded.device)))
    assert meetings == 0 and lines.total() <= plain_lines.total(), (lines, plain_lines)
    weights, random_state = sharded.full_state_dict(), from_all(torch.sim.get_rng_state())[0]
    sharded.save_checkpoint(folder / "simulated")
    torch.sim.manual_seed(RANK + 1)
    next(sharded.parameters()).data.zero_()
    sharded.load_checkpoint(folder / "simulated")
    torch.testing.assert_close(
        (sharded.full_state_dict(), torch.sim.get_rng_state()), (weights, random_state)
    )


def disagreement(folder):
    model = build("llama")
    with pytest.raises(fxshard.FxshardError, match="Rank 3 and rank 0 disagree on the plan"):
        split(model, tp=4 if RANK == 3 else 2, dp=1)
    sharded = split(model, tp=2, pp=2)
    with pytest.raises(fxshard.FxshardError, match=r"Rank 2 .* shape.*\(4, 7\)"):
        sharded(**batch("llama", 4, 7 if RANK == 2 else 9))
    with pytest.raises(fxshard.FxshardError, match=r"Rank 1 .* values"):
        sharded(input_ids=torch.full((2, 3), 5 + RANK))
    with pytest.raises(fxshard.FxshardError, match="started 4 processes"):
        split(model, gpus=8)
    assert_same_outputs(sharded, model, batch("llama"))


def other_values(folder):
    """Each way for ranks to differ raises on all of them, and leaves the model sound."""
    model = Small(lambda self, x, scale=1.0: self.mlp(x) * scale * self.gain, gain=1.0)
    sharded, large = compiled(model, tp=2, dp=2), torch.zeros(2**15, 3, 4)
    large[-1, 1, 1] = RANK
    with pytest.raises(fxshard.FxshardError, match="the batch's values"):
        sharded(large)
    for step in range(5):  # first as a constant of the graph, and then as a symbol
        with pytest.raises(fxshard.FxshardError, match="other arguments"):
            sharded(rows(), step + RANK / 7 + 2)
    sharded.gain = RANK
    with pytest.raises(fxshard.FxshardError, match="attributes"):
        sharded(rows())
    sharded.gain, sharded.unread = 1.0, RANK
    with pytest.raises(fxshard.FxshardError, match="state dict's values"):
        sharded.load_state_dict({key: x + RANK for key, x in model.state_dict().items()})
    assert_same_calls(model, sharded=sharded)
    with pytest.raises(fxshard.FxshardError, match="generate"):
        split(build("llama"), tp=4).generate(**batch("llama"), max_new_tokens=2 + RANK)


def calls_on_one_rank(folder):
    """The other ranks go on to a call of their own. All raise, and can then go on together."""
    sharded = split(build("llama"), tp=2, pp=2)
    inputs = batch("llama", labels=True)
    loss = sharded(**inputs).loss
    lone_calls = {
        "save_pretrained": lambda: sharded.save_pretrained(folder / "alone"),
        "save_checkpoint": lambda: sharded.save_checkpoint(folder / "alone"),
        "full_state_dict": sharded.full_state_dict,
        "generate": lambda: sharded.generate(inputs["input_ids"], max_new_tokens=1),
        "forward": lambda: sharded(**inputs),
        "train_step": lambda: sharded.train_step(**inputs),
        "backward": loss.backward,
        "clip_grad_norm_": lambda: sharded.clip_grad_norm_(1.0),
        "reading lm_head.weight": lambda: sharded.lm_head.weight.sum(),
        "compile": lambda: compiled(Small(), tp=4),
    }
    for name, call in lone_calls.items():
        with pytest.raises(fxshard.FxshardError, match=f"different calls.*the other to .*{name}"):
            call() if RANK == 0 else sharded.model.norm.weight.grad


def a_call_against_a_barrier(folder):
    """It ends the job, so it is the last. Both ranks must be stopped, and then count as having passed."""
    sharded = compiled(Small(), tp=2)
    end = os._exit

    def stop(status):
        cause = sharded._engine.backend.watchdog.reason_to_stop()
        if status and re.search(r"full_state_dict.* for rank 1, .*torch\.distributed\.barrier", cause):
            (folder / f"a_call_against_a_barrier.passed-on-{RANK}").touch()
        time.sleep(2 * watchdog.BEAT_SECONDS)  # or the other rank would lose its connection first
        end(0)

    with mock.patch.object(os, "_exit", stop):
        sharded.full_state_dict() if RANK == 0 else dist.barrier()
    pytest.fail("The call has returned.")


def other_weights(folder):
    def built(seed):
        model = Small(lambda self, x: self.mlp(x) * self.table + self.plain)
        torch.manual_seed(seed)
        model.mlp[0].reset_parameters()
        model.table, model.plain = torch.rand(2, 4)
        return model

    with pytest.warns(fxshard.FxshardWarning, match="rank 0's values"):
        sharded = compiled(built(RANK), tp=2, dp=2)
    assert_same_calls(built(0), sharded=sharded)
    other = build("llama")
    other.model.norm.weight.data += RANK
    other.config.save_pretrained(folder / f"machine-{RANK}")
    safetensors.torch.save_file(other.state_dict(), folder / f"machine-{RANK}" / "model.safetensors")
    with pytest.raises(fxshard.FxshardError, match=r"values of model\.norm\.weight"):
        split(folder / f"machine-{RANK}", tp=4)


def as_an_object(folder):
    model = Small()
    sharded = compiled(model, tp=2, dp=2)
    with pytest.raises(fxshard.FxshardError, match="DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(nn.Sequential(sharded))
    with pytest.raises(fxshard.FxshardError, match="create_graph"):
        torch.autograd.grad(sharded(rows()).sum(), list(sharded.parameters()), create_graph=True)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(fxshard.FxshardError, match="tangent"):
        sharded(forward_ad.make_dual(rows(), rows()))
    with pytest.raises(fxshard.FxshardError, match="pickled"):
        pickle.dumps(sharded)
    parent = nn.ModuleDict({"net": sharded})
    second, slices = copy.deepcopy(sharded), copy.deepcopy(parent.state_dict())
    for weight in sharded.parameters():
        weight.data = weight.data * 0
    assert_same_calls(Small(), sharded=second)
    parent.load_state_dict(slices)
    assert_same_calls(model, sharded=sharded)
    with pytest.raises(fxshard.FxshardError, match="slices of rank"):
        parent.load_state_dict(from_all(slices)[(RANK + 1) % 4])
    with pytest.warns(fxshard.FxshardWarning, match="LBFGS's update of one rank's weights differs"):
        pipeline = compiled(Small(), pp=2, dp=2)
        pipeline.make_optimizer(torch.optim.LBFGS)


def random_modules(folder):
    with in_float64():
        assert sum(trial(seed)["matched"] for seed in range(100, 108)) >= 30


def loading(folder):
    """The folder holds a checkpoint in several files. Its new head must come out alike on all ranks."""
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    options = {"tp": 2, "pp": 2, "task": "classify", "objective": "memory", "seq": 16, "batch": 1}
    torch.manual_seed(RANK)
    fxshard.plan(folder, **options)
    gc.collect()
    seen, done = [proc_counter("status", "RssAnon")], threading.Event()

    def watch():
        while not done.wait(0.002):
            seen.append(proc_counter("status", "RssAnon"))

    threading.Thread(target=watch).start()
    try:
        sharded = fxshard.compile(folder, **options)
    finally:
        done.set()
    assert max(seen) - seen[0] < 0.45 * size
    heads = [
        each for each in from_all(dict(sharded.named_parameters()).get("score.weight")) if each is not None
    ]
    assert len(heads) == 2 and torch.equal(*heads)


def costs(folder):
    model = build("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=4, vocab_size=4001)
    for options in [
        {"mode": "infer", "tp": 2},
        {"mode": "train", "recompute": "none", "tp": 2},
        {"mode": "train", "recompute": "full", "tp": 2},
        {"mode": "train", "recompute": "none", "tp": (3, 1)},
    ]:
        found = measure(model, pp=2, batch=8, seq=128, microbatches=2, **options)
        noise = 3 * 2**20
        assert 0.95 * found.used_bytes - noise <= found.planned_bytes <= 1.1 * found.used_bytes + noise, (
            options,
            found,
        )
        assert found.planned_sent == pytest.approx(found.sent, rel=0.05), (options, found)
    # The plan for an ordinary loop is only an upper bound on its memory.
    found = measure(
        model, tp=2, pp=2, batch=8, seq=128, microbatches=2, mode="train", loop="backward", recompute="none"
    )
    assert found.used_bytes <= found.planned_bytes, found
    assert found.planned_sent == pytest.approx(found.sent, rel=0.05), found


def _failing(fail):
    sharded = split(build("llama"), tp=2)
    sharded(**batch("llama"))
    if RANK == 1:
        sharded._engine._execute = lambda *args: fail()
    sharded(**batch("llama"))


def dies(folder):
    _failing(lambda: os._exit(9))


def raises(folder):
    """And tries again, and lingers, so that no closed socket tells the other rank."""
    os.environ["FXSHARD_SILENCE_SECONDS"] = "2"
    with pytest.raises(ZeroDivisionError):
        _failing(lambda: 1 / 0)
    with pytest.raises(fxshard.FxshardError, match="can't go on"):
        compiled(Small(), tp=2)
    time.sleep(60)


def holds_the_interpreter(folder):
    sharded = compiled(Small(), tp=2)
    if RANK == 0:
        ctypes.PyDLL(None).sleep(7)
    assert_same_calls(Small(), sharded=sharded)


def slow_save(folder):
    """A write outlasts the limit on silence, and the other rank meets the first between any two."""
    sharded, positions = compiled(Small(), dp=2), []

    def slowly(*args, **kwargs):
        ctypes.PyDLL(None).sleep(0 if positions else 4)
        positions.append(sharded._engine.backend.watchdog.position)
        safetensors.torch.save_file(*args, **kwargs)

    with mock.patch.object(pretrained, "save_file", slowly):
        sharded.save_pretrained(folder / "slow", max_shard_size=1)
    assert RANK == 1 or len(set(positions)) >= 3


def freezes(folder):
    os.environ["FXSHARD_SILENCE_SECONDS"] = "3"
    _failing(lambda: os.kill(os.getpid(), signal.SIGSTOP))


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        globals()[scenario](Path(sys.argv[1]))
        Path(sys.argv[1], f"{scenario}.passed-on-{RANK}").touch()
    dist.destroy_process_group()
