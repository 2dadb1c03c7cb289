"""What each rank of a job runs: scenarios.py FOLDER NAME... Starting ranks is slow, so a job runs several."""

import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import fxshard
from benchmarks.memory import measure, proc_counter
from fxshard.runtime import faults
from tests.frontend.test_autograd_habits import FUNCTIONS, Model
from tests.models import assert_near, assert_same_gradients, assert_same_outputs, batch, build, split
from tests.op_cases import CASES, check_case
from tests.runtime.test_generation import SEARCHES, assert_same_tokens, prompts
from tests.runtime.test_training import Dropping

RANK = int(os.environ["RANK"])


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
    with pytest.raises(fxshard.FxshardError, match="train_step"):
        sharded(**batch(kind, labels=True)).loss.backward()


def own_backward(folder):
    model = Model(FUNCTIONS["clips large gradients"])
    x = torch.ones(4, 8)
    sharded = split(model, tp=4, mode="train", example_inputs=(x,)).train()
    sharded.train_step(x)
    model(x).backward()
    for name, grad in sharded.full_gradients().items():
        assert_near(grad, model.get_parameter(name).grad)


def nodes(folder):
    """Started as two nodes of two."""
    plan = fxshard.compile(build("llama"), batch=1, seq=64, objective="memory").plan
    assert plan.request.cluster.gpus_per_node == 2 and plan.tp <= 2


def ordinary_loop(folder):
    model = build("falcon")
    sharded = split(model, mode="train", loop="backward", tp=2)
    assert_same_gradients(sharded, model, *(batch("falcon", n, labels=True) for n in (3, 1)), ordinary=True)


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
        {"mode": "infer"},
        {"mode": "train", "recompute": "none"},
        {"mode": "train", "recompute": "full"},
    ]:
        found = measure(model, tp=2, pp=2, batch=8, seq=128, microbatches=2, **options)
        noise = 3 * 2**20
        assert 0.95 * found.used_bytes - noise <= found.planned_bytes <= 1.1 * found.used_bytes + noise, (
            options,
            found,
        )
        assert found.planned_sent == pytest.approx(found.sent, rel=0.05), (options, found)


def _failing(fail):
    sharded = split(build("llama"), tp=2)
    sharded(**batch("llama"))
    if RANK == 1:
        sharded._engine._execute = lambda *args: fail()
    sharded(**batch("llama"))


def dies(folder):
    _failing(lambda: os._exit(9))


def raises(folder):
    """And lingers, so that no closed socket tells the other rank."""
    try:
        _failing(lambda: 1 / 0)
    except ZeroDivisionError:
        time.sleep(60)


def freezes(folder):
    faults.SILENCE_S = 3
    _failing(lambda: os.kill(os.getpid(), signal.SIGSTOP))


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        globals()[scenario](Path(sys.argv[1]))
        print("scenario done", scenario, flush=True)
    dist.destroy_process_group()
