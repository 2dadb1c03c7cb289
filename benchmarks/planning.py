"""The time that planning takes, whole process against whole process.

python benchmarks/planning.py
python benchmarks/planning.py --mixtures
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import transformers

# Llama 3.1's published sizes.
SHARED = {
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
SIZES = {
    "70b": {
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
    },
    "405b": {
        "num_hidden_layers": 126,
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_attention_heads": 128,
    },
}
ROUNDS = 3


class Usage(NamedTuple):
    """What a process took."""

    wall_s: float
    cpu_s: float
    peak_bytes: float  # resident


def export(folder: str) -> None:
    import torch

    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
        ids, mask = torch.ones(2, 2, 512, dtype=torch.long)
    dims = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    torch.export.export(model, (ids, mask), dynamic_shapes=(dims, dims), strict=False)


def timed(*args: object, cache: str) -> Usage:
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    job = subprocess.Popen(
        [sys.executable, *map(str, args)],
        env=os.environ | {"FXSHARD_CACHE": cache},
        stdout=quiet,
        stderr=quiet,
    )
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0, args
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def mixtures() -> None:
    """Time the largest mixtures of experts beside Llama-405B, each with an empty trace cache.

    Their published sizes are the defaults of their configs.
    """
    configs = {
        "Llama-3.1-405B": transformers.LlamaConfig(**SHARED, **SIZES["405b"]),
        "DeepSeek-V3": transformers.DeepseekV3Config(dtype="bfloat16", max_position_embeddings=163840),
        "GLM-5": transformers.GlmMoeDsaConfig(dtype="bfloat16"),
    }
    for mode in ("train", "generate"):
        rounds = [[first_plan(config, mode) for config in configs.values()] for _ in range(ROUNDS)]
        for name, usages in zip(configs, zip(*rounds)):
            usage = Usage(*map(statistics.median, zip(*usages)))
            ratios = [own.cpu_s / dense.cpu_s for own, (dense, *_) in zip(usages, rounds)]
            print(
                f"{name} on 256 GPUs, to {mode}: {usage.cpu_s:.0f} CPU-seconds, "
                f"{statistics.median(ratios):.2f} times the 405B's ({min(ratios):.2f}-{max(ratios):.2f}), "
                f"in {usage.peak_bytes / 2**30:.2f} GiB",
                flush=True,
            )


def first_plan(config: transformers.PreTrainedConfig, mode: str) -> Usage:
    with tempfile.TemporaryDirectory() as work:
        config.save_pretrained(Path(work, "model"))
        flags = "--gpus", 256, "--gpu", "h100-80gb", "--mode", mode, "--batch", 32
        return timed("-m", "fxshard", "plan", Path(work, "model"), *flags, cache=work)


def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as work:
            for name, sizes in SIZES.items():
                transformers.LlamaConfig(**SHARED, **sizes).save_pretrained(Path(work, name))
            flags = "--gpu", "h100-80gb", "--mode", "train", "--seq", 2048
            plans = [("70b", 64, 128), ("70b", 48, 128), ("405b", 1024, 2048)]
            found = [timed(__file__, Path(work, "70b"), cache=work)]
            for name, gpus, batch in plans:
                found.append(
                    timed(
                        "-m",
                        "fxshard",
                        "plan",
                        Path(work, name),
                        "--gpus",
                        gpus,
                        "--batch",
                        batch,
                        *flags,
                        cache=work,
                    )
                )
        (bare, cold, warm, large), peak = (usage.wall_s for usage in found), found[-1].peak_bytes
        rounds.append((bare, cold / bare, warm / bare, large / cold, peak / 2**30))
    bare, cold, warm, large, peak = map(statistics.median, zip(*rounds))
    print(f"70B on 64 GPUs: {cold:.2f} of a bare export ({bare:.0f} s); again on 48 GPUs: {warm:.2f}")
    print(f"405B on 1,024 GPUs: {large:.2f} times the 70B's first plan, in {peak:.2f} GiB")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["--mixtures"]:
            mixtures()
        case [folder]:
            export(folder)
