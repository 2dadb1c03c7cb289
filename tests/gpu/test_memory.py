"""The allocator's peak against the forecast. One rank has its process's allocator to itself.

test_torchrun.py does the same for each rank of a split.
"""

import functools

import pytest

from fxshard.doctor.checks.bench import planned_step
from fxshard.doctor.checks.memory import judge_peaks, measure_peaks
from fxshard.doctor.results import Status
from fxshard.frontend.example_inputs import example_inputs
from tests.gpu.cards import IS_REHEARSAL, bench, split
from tests.models import build

WIDTH, SEQ = (256, 127) if IS_REHEARSAL else (1024, 1023)  # an odd length, whose mask must be padded
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 3 * WIDTH,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 8 * WIDTH,
}
HALF = "half"  # bfloat16, or float16 on a GPU without it
CASES = {
    "inference": ("llama", {"mode": "infer", "dtype": HALF}),
    "generation": ("llama", {"mode": "generate", "dtype": HALF, "new_tokens": 8}),
    "float32": ("llama", {"mode": "train", "recompute": "none"}),
    "half": ("llama", {"mode": "train", "dtype": HALF, "recompute": "none"}),
    "recomputation": ("llama", {"mode": "train", "dtype": HALF, "recompute": "full"}),
    "master weights": ("llama", {"mode": "train", "dtype": HALF, "master_weights": True}),
    "autocast": ("llama", {"mode": "train", "autocast": HALF, "recompute": "none"}),
    "offload": ("llama", {"mode": "train", "recompute": "none", "offload": "full"}),
    "offloaded inference": ("llama", {"mode": "infer", "dtype": HALF, "offload": "full"}),
    "experts": ("mixtral", {"mode": "train", "dtype": HALF, "recompute": "none"}),
}


@functools.cache
def model_of(kind):
    return build(kind, **SIZES)


def planned_generation(sharded):
    workload = sharded.plan.request.workload
    prompt = example_inputs(sharded.source, batch=workload.batch, seq=workload.seq, labels=False)
    return lambda: sharded.generate(
        **prompt, min_new_tokens=workload.new_tokens, max_new_tokens=workload.new_tokens
    )


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_as_planned(case, note_figure):
    (kind, options), one_rank = CASES[case], bench(1)
    options = {name: one_rank.half_dtype if value == HALF else value for name, value in options.items()}
    model, make_step = model_of(kind), planned_generation if options["mode"] == "generate" else planned_step
    (peak,) = measure_peaks(
        one_rank, lambda: split(model, 1, batch=4, seq=SEQ, microbatches=1, **options), make_step
    )
    note_figure(f"{peak} ({peak.ratio:.0%})")
    assert judge_peaks([peak]).status is Status.PASS, str(peak)
