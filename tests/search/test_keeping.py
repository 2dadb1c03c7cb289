"""The costs of divided, offloaded and encoded weights against sums by hand, and the search among them."""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from torch import nn, ones

import fxshard
from fxshard.core.encoding import Encoding, encoded_bytes
from fxshard.cost_model.keeping.offload import NO_OFFLOAD, Offload
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search import stage_partition
from fxshard.search.bounds import lower_bound
from fxshard.search.branch_and_bound import any_that_fits, configs_of, search
from fxshard.search.configs import tiers
from fxshard.search.offloading import offload_to_fit
from fxshard.search.recomputation import recompute_to_fit
from fxshard.search.space import SearchSpace
from tests.search.spaces import space_of

MATRICES, WIDTH, ROWS = 16, 384, 6
MATRIX = 4 * WIDTH * WIDTH  # bytes in float32
WEIGHTS = MATRICES * MATRIX
BUCKET = 2 * MATRIX  # each layer is a block
EVERY_WEIGHT = frozenset(range(MATRICES))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(MATRICES // 2)))

    def forward(self, x):
        return {"loss": self.layers(x).mean()}


@cache
def traced(length=1):
    return space_of(Stack(), (ones(ROWS, length, WIDTH),), gpus=1, gpu="a100-80gb", mode="train")


def asked(gpus, memory=2**36, host=None, length=1, pins=(), **options):
    """Return the space and a request for GPUs that have no overhead, so that small tensors fill them."""
    space, request = traced(length)
    gpu = replace(space.gpu, overhead_bytes=0, communicator_bytes=0)
    cluster = replace(request.cluster, gpu=gpu, limits_bytes=(int(memory),) * gpus, host_memory_bytes=host)
    return space, replace(request, cluster=cluster, pins=replace(request.pins, **dict(pins)), **options)


def priced(dp, zero, microbatches=1, offload=NO_OFFLOAD, length=1):
    space, request = asked(dp, length=length)
    config = ParallelConfig.uniform(request, 1, 1, dp, microbatches, zero)
    model = space.pipeline_model(config)
    return model.estimate(config, (0,), np.zeros(model.block_count, bool), offload)


@pytest.mark.parametrize(("zero", "weights"), [(2, WEIGHTS + WEIGHTS / 3), (3, WEIGHTS / 3)])
def test_replicas_divide_what_lasts(zero, weights):
    memory = priced(3, zero).stages[0].memory
    assert [memory.weights[0], memory.gradients[0]] == pytest.approx([weights, WEIGHTS / 3])
    assert BUCKET < memory.activations[0] < 6 * BUCKET  # a few buckets, however many there are


@pytest.mark.parametrize("microbatches", [1, 2])
def test_each_microbatch_gathers_and_reduce_scatters(microbatches):
    def sent(zero):
        return priced(3, zero, microbatches).sent_bytes.ravel() / (2 / 3)

    assert sent(2) == pytest.approx([(microbatches + 1) * WEIGHTS] * 3, rel=1e-4)
    # The first weight is a block by itself. Its input needs no gradient, so the backward pass leaves it.
    assert sent(3) == pytest.approx([microbatches * (3 * WEIGHTS - MATRIX)] * 3, rel=1e-4)


def test_offloaded_owners_take_their_gradients_and_state_along():
    resident = priced(1, 0, 2, Offload(EVERY_WEIGHT))
    fetched = priced(1, 0, 2, Offload(EVERY_WEIGHT, EVERY_WEIGHT))
    for layout, weights, copied in (resident, WEIGHTS, 3 * WEIGHTS), (fetched, 0, 6 * WEIGHTS - 2 * MATRIX):
        (stage,) = layout.stages
        assert [stage.memory.weights, stage.memory.gradients, stage.memory.optimizer] == [weights, 0, 0]
        assert stage.copied_bytes == pytest.approx(copied)
        # Pinned weights and gradients are rounded up. Then come arriving gradients, state and temporaries.
        assert layout.host_bytes == pytest.approx(2 * MATRICES * 2**20 + WEIGHTS + 2 * WEIGHTS + 2 * MATRIX)
        assert layout.step_s > 20 * WEIGHTS / layout.config.request.cluster.gpu.host_memory_bytes_per_s


def test_offloaded_activations_stay_for_two_blocks():
    plain = priced(1, 0, length=512)
    offloaded = priced(1, 0, offload=Offload(activations=frozenset(range(len(plain.recomputed)))), length=512)
    result_bytes = 4 * ROWS * 512 * WIDTH
    assert plain.stages[0].memory.activations > MATRICES * result_bytes
    assert offloaded.stages[0].memory.activations < (9 + 1) * result_bytes  # the caller's input stays too
    assert offloaded.stages[0].copied_bytes == 2 * (MATRICES - 1) * result_bytes  # all but the input


def test_encoded_weights_are_priced_as_stored_and_decoded_one_at_a_time():
    space, request = asked(1)
    nf4, names = Encoding("nf4"), list(space.traced.weights)
    frozen = replace(space.traced, trainable=frozenset(names[:1]))
    encoded = replace(frozen, encodings=dict.fromkeys(names[1:], nf4))
    plain, layout = (search(SearchSpace(each, request), request).best for each in (frozen, encoded))
    memory = layout.stages[0].memory
    assert memory.weights == MATRIX + (MATRICES - 1) * encoded_bytes(nf4, (WIDTH, WIDTH), None, ())
    assert MATRIX <= memory.activations < 2 * MATRIX
    assert layout.step_s > plain.step_s


def test_a_replica_with_a_row_less_has_fewer_activations():
    options = {"gpus": 4, "dp": 4, "zero": 3, "microbatches": 1, "mode": "train", "gpu": "cpu"}
    plan = fxshard.plan(Stack(), example_inputs=(ones(ROWS, 512, WIDTH),), **options)
    first, second, third, fourth = (rank.memory.activations for rank in plan.ranks)
    assert first == second > 1.5 * third and third == fourth


def test_the_higher_levels_are_for_time_or_for_what_does_not_fit():
    def best(memory, **options):
        return search(*asked(3, memory, pins={"dp": 3}, **options)).best

    assert not best(2**36).config.divides_weights
    assert [best(factor * WEIGHTS).config.zero for factor in (3.6, 2.9, 2.2)] == [1, 2, 3]
    assert best(2.2 * WEIGHTS).fits and not best(WEIGHTS).fits
    assert not best(2.2 * WEIGHTS, offload="auto").offload
    assert best(WEIGHTS, offload="auto").fits
    assert any_that_fits(*asked(3, WEIGHTS, pins={"dp": 3}, offload="auto")).offload
    _, request = asked(3, objective="time")
    assert tiers(request)[0].zero_levels == (0, 1, 2, 3)
    adafactor = replace(request, workload=replace(request.workload, optimizer="adafactor"))
    assert [tier.zero_levels for tier in tiers(adafactor)] == [(0, 1)]


@pytest.mark.parametrize("executor", ["torchrun", "one-process"])
@pytest.mark.parametrize("offload", ["none", "full"])
def test_bounds_hold_and_the_search_finds_the_fastest(executor, offload):
    options = {"objective": "time", "executor": executor, "offload": offload}
    space, request = asked(6, 1.6 * WEIGHTS, pins={"tp": 1, "pp": 2, "recompute": "none"}, **options)
    fastest_s = []
    for config in configs_of(space, request):
        model, bound = space.pipeline_model(config), lower_bound(space, config)
        candidates = stage_partition.candidate_boundaries(model, 2)[1:]
        layouts = [recompute_to_fit(model, config, (0, boundary)) for boundary in candidates]
        for layout in layouts:
            assert bound.step_s <= layout.step_s and bound.comm_bytes <= layout.comm_bytes
            assert bound.utilisation <= layout.utilisation
        least_s = min((layout.nominal_s for layout in layouts if layout.fits), default=None)
        solved = stage_partition.least_time(model, config)
        assert (solved and solved.nominal_s) == pytest.approx(least_s)
        fastest_s += [solved.step_s] if solved else []
    assert search(space, request).best.step_s == min(fastest_s)


@pytest.mark.parametrize(("gpus", "length", "memory"), [(1, 1, 3), (1, 1, 0.7), (2, 1, 1), (1, 512, 1.8)])
def test_auto_can_take_nothing_back(gpus, length, memory):
    pins = {"pp": gpus, "microbatches": 6, "recompute": "none"}
    space, request = asked(gpus, memory * WEIGHTS, length=length, pins=pins, offload="auto")
    best = search(space, request).best
    assert best.fits and bool(best.offload.activations) == (length > 1)
    owners, weights, blocks = best.offload.owners, best.offload.weights, best.offload.activations
    lesser = itertools.chain(
        (Offload(owners - {row}, weights, blocks) for row in owners - weights),
        (Offload(owners, weights - {row}, blocks) for row in weights),
        (Offload(owners, weights, blocks - {block}) for block in blocks),
    )
    model = space.pipeline_model(best.config)
    assert not any(
        model.estimate(best.config, best.first_reads, best.recomputed, less).fits for less in lesser
    )


def test_auto_finds_the_fastest_configuration():
    space, request = asked(2, 1.2 * WEIGHTS, pins={"dp": 2}, objective="time", offload="auto")
    fastest_s = np.inf
    for config in configs_of(space, request, tiers(request)[-1]):
        layout = offload_to_fit(space.pipeline_model(config), config, (0,))
        assert layout.fits and lower_bound(space, config).step_s <= layout.step_s
        fastest_s = min(fastest_s, layout.step_s)
    assert search(space, request).best.step_s == fastest_s


def test_a_small_host_gets_weights_whole_or_is_named_as_what_overflows():
    def best(host):
        return search(*asked(1, 3 * WEIGHTS, host, pins={"microbatches": 1}, offload="auto")).best

    unlimited = best(None)
    limited, impossible = best(int(unlimited.host_bytes) - 1), best(MATRIX)
    assert not unlimited.offload.weights
    assert limited.fits and limited.offload.weights
    assert impossible.utilisation <= 1 and not impossible.fits
