from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fxshard import FxshardError
from fxshard.core import ops
from fxshard.core.ops import class_statistics, cross_entropy_of, seeding

EDGES = [0, 7, 7, 30, 40]  # the second rank has no classes


def split_losses(logits, target):
    by_rank = [class_statistics(logits[:, a:b], target, a, 40, -100) for a, b in pairwise(EDGES)]
    return cross_entropy_of(torch.cat(by_rank), target, 0, -100, logits.dtype)


def with_gradient(losses, logits, target):
    logits = logits.clone().requires_grad_()
    found = losses(logits, target)
    return found, *torch.autograd.grad(found.sum(), logits)


@pytest.mark.parametrize("offset", [0, -100, 10_000])  # GPT-2's logits lie near -100
def test_a_split_cross_entropy_is_as_exact_far_from_zero(offset):
    torch.manual_seed(0)
    target = torch.randint(30, (64,))
    logits = torch.randn(64, 40) + 10 * F.one_hot(target, 40) + offset
    logits[:8, 30:] = -torch.inf
    target[-1] = -100
    exact = with_gradient(lambda x, y: F.cross_entropy(x, y, reduction="none"), logits.double(), target)
    for got, want in zip(with_gradient(split_losses, logits, target), exact):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=4e-7)


CPU = torch.device("cpu")


def seeded_dropout(x, device):
    state = ops.reseed(device, 1, 2)
    result = F.dropout(x)
    ops.restore(device, state)
    return result


def test_recomputation_that_stops_at_a_random_op_leaves_the_generator_as_it_was():
    torch.manual_seed(7)
    before, x = torch.get_rng_state(), torch.ones(50, requires_grad=True)
    result = ops.recompute(seeded_dropout, x, CPU)
    result.sum().backward()
    assert torch.equal(x.grad, result)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_device_without_an_index_is_the_current_one(monkeypatch):
    generators = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    state = ops.reseed(torch.device("cuda"), 5)
    assert [generator.initial_seed() for generator in generators] == [0, hash((5,)) % 2**63]
    ops.restore(torch.device("cuda"), state)
    assert generators[1].initial_seed() == 1


@pytest.mark.parametrize("kind", ["functions", "the CPU's generator", "no way to seed"])
def test_a_device_without_generator_objects_is_seeded_or_refused(kind, monkeypatch, request):
    own, device, rand = torch.Generator(), torch.device("mps"), torch.rand
    functions = SimpleNamespace(
        get_rng_state=lambda device: own.get_state(),
        set_rng_state=lambda state, device: own.set_state(state),
        manual_seed=own.manual_seed,
    )
    source = torch.default_generator if kind == "the CPU's generator" else own
    monkeypatch.setattr(torch, "mps", functions if kind == "functions" else SimpleNamespace())
    monkeypatch.setattr(torch, "rand", lambda size, device: rand(size, generator=source))
    request.addfinalizer(seeding._check_that_seeds_hold.cache_clear)
    if kind == "no way to seed":
        with pytest.raises(FxshardError, match="can't be seeded"):
            ops.reseed(device, 3)
        return
    before = source.get_state()
    state = ops.reseed(device, 3)
    assert source.initial_seed() == hash((3,)) % 2**63
    ops.restore(device, state)
    assert torch.equal(source.get_state(), before)


@pytest.mark.parametrize(("start", "rows"), [(0, 2), (1, 3), (3, 1)])
def test_rows_of_ctc_targets_that_lie_end_to_end(start, rows):
    torch.manual_seed(0)
    lengths, frames = torch.tensor([3, 0, 4, 2]), torch.full((4,), 9)
    scores, targets = torch.randn(9, 4, 6).log_softmax(2), torch.randint(1, 6, (9,))
    want = F.ctc_loss(scores, targets, frames, lengths, reduction="none")
    own = slice(start, start + rows)
    own_targets = ops.ctc_targets(targets, lengths, start, rows)
    got = F.ctc_loss(scores[:, own], own_targets, frames[own], lengths[own], reduction="none")
    torch.testing.assert_close(got, want[own])
    with pytest.raises(IndexError):
        ops.ctc_targets(targets[:-1], lengths, 3, 1)


def test_an_empty_shard_of_8_bit_floats_stays_in_the_backward_pass():
    x = torch.ones(2, 0, requires_grad=True)
    rounded = ops.zeros_after([2, 0], torch.float8_e4m3fn, x)
    ops.zeros_after([2, 0], torch.float32, rounded).sum().backward()
    assert rounded.dtype == torch.float8_e4m3fn
    assert x.grad.shape == x.shape
