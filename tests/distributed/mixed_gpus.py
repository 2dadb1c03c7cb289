"""Plans for GPUs of different speeds, against the unsplit model. These run in one process too."""

import tempfile
from pathlib import Path

from tests.models import assert_same_gradients, assert_same_outputs, batch, build, split


def profiles_with_speeds(folder, *speeds):
    """Return a file for each GPU. They are so slow that even a tiny model is bound by their work."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    paths = [folder / f"speed-{speed}.toml" for speed in speeds]
    for path, speed in zip(paths, speeds):
        rates = f"fp32_tflops = {speed * 1e-7}\nmemory_gb_per_s = {speed * 1e-4}\n"
        path.write_text(f'format = 1\nextends = "a100-80gb"\nmultiprocessors = 0\n{rates}')
    return paths


def split_on(folder, speeds, **layout):
    model = build("llama", tie_word_embeddings=True)
    gpu = profiles_with_speeds(folder, *speeds)
    return split(model, gpu=gpu, mode="train", batch=8, objective="time", **layout), model


def held(plan, name):
    """Return how much of a weight's sharded dim each rank of its tensor group has."""
    return [sum(stop - start for start, stop in ranges) for ranges in plan.weights[name].ranges]


def more_heads_and_rows(folder):
    """The slow ranks come first. Of three rows, their replica has a microbatch fewer than the other."""
    sharded, model = split_on(folder, (1, 3, 3, 9), tp=2, dp=2, microbatches=2, zero=3)
    slow, fast = held(sharded.plan, "model.layers.0.mlp.up_proj.weight")
    assert sharded.plan.row_shares == (2, 6) and 2.5 < fast / slow < 3.5
    assert_same_outputs(sharded.eval(), model, batch("llama", 7))
    assert_same_gradients(sharded, model, *(batch("llama", rows, labels=True) for rows in (8, 3)))


def stages_with_their_own_shards(folder):
    """A weight is tied across two stages of one width, whose fast ranks are at opposite ends."""
    sharded, model = split_on(folder, (1, 3, 3, 1), tp=2, pp=2, microbatches=2, schedule="1f1b")
    names = [name for name in sharded.plan.weights if "up_proj.weight" in name]
    first, last = (held(sharded.plan, names[layer]) for layer in (0, -1))
    assert first[1] > 2 * first[0] and last[0] > 2 * last[1]
    assert_same_gradients(sharded, model, batch("llama", labels=True), ordinary=True)
