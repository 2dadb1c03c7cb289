"""Advice to divide, offload, adapt or quantise: each line fits when it is pasted."""

import shlex

import pytest

import fxshard
from tests.search.test_plans import config, kinds

TRAINING = {"gpu": "cpu", "mode": "train", "batch": 2, "seq": 16, "tp": 1, "pp": 1}


def model():
    return config(layers=2, hidden=768, vocab=200, heads=8)


def advice_that_fits(**options):
    """Return the advice by its flags, in its order, having planned each line that concerns the weights."""
    with pytest.raises(fxshard.DoesNotFit) as refusal:
        fxshard.plan(model(), **options)
    advice = refusal.value.plan.advice
    assert list(advice) == sorted(advice, key=lambda tip: tip.changes_numbers)
    for tip in advice:
        words = shlex.split(tip.flags)
        changes = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2])}
        assert tip.flags in str(refusal.value)
        if changes.keys() & {"zero", "offload", "host_memory", "lora", "quantize"}:
            assert fxshard.plan(model(), **options | changes).fits
    return {tip.flags: tip.changes_numbers for tip in advice}


def least_peak(**options):
    return max(rank.peak_bytes for rank in fxshard.plan(model(), objective="memory", **options).ranks)


def test_training_gets_zero_and_offloading_before_adapters():
    options = TRAINING | {"gpus": 2, "zero": 0}
    advice = advice_that_fits(memory=least_peak(**options) - 1, **options)
    assert list(advice.items())[:2] == [("--zero 1", False), ("--offload auto", False)]
    assert advice["--lora 16"] and advice["--lora 16 --quantize nf4"]


def test_only_the_quantisation_that_fits_is_advised():
    options = {"gpus": 1, "gpu": "cpu", "batch": 1, "seq": 16}
    advice = advice_that_fits(memory=least_peak(quantize="int8", **options) - 1, **options)
    assert advice["--quantize nf4"] and "--quantize int8" not in advice


def test_a_host_that_is_too_small_is_named():
    options = TRAINING | {"gpus": 1, "offload": "full", "host_memory": "1MiB"}
    first, *_ = advice_that_fits(**options)
    assert first.startswith("--host-memory ")
    tight, roomy = (fxshard.plan(model(), **options | {"host_memory": x}) for x in (first.split()[1], "1TiB"))
    assert "host-memory" in kinds(tight) - kinds(roomy)
