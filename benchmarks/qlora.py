"""LoRA on a real model over three CPU ranks, with its base weights as floats and in NF4: loss and memory.

MALLOC_MMAP_THRESHOLD_=16384 PYTHONPATH=. torchrun --standalone --nproc-per-node 3 benchmarks/qlora.py

The text is Python's language reference. The setting makes the resident set follow the live tensors.
"""

import argparse
import gc
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers

import fxshard
from benchmarks.memory import proc_counter

ROWS, LENGTH = 4, 64
HELD_OUT_BATCHES = 4
LORA_RANK, LEARNING_RATE = 16, 1e-3
MIB = 2**20


def batches(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return shuffled batches to train on, and held-out ones that share no paragraph with them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    seen: set[str] = set()  # the reference repeats some sections under several topics

    def cut(texts: list[str]) -> torch.Tensor:
        paragraphs = [x for x in dict.fromkeys("\n\n".join(texts).split("\n\n")) if x not in seen]
        seen.update(paragraphs)
        ids = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
        rows = ids[: len(ids) - len(ids) % (ROWS * LENGTH)].view(-1, LENGTH)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        return rows[order].view(-1, ROWS, LENGTH)

    texts = [topics[topic] for topic in sorted(topics)]
    held_out = cut(texts[::5])[:HELD_OUT_BATCHES]
    return cut(texts), held_out


@torch.no_grad()
def loss_on(model: torch.nn.Module, data: torch.Tensor) -> float:
    return sum(model.eval()(input_ids=ids, labels=ids).loss.item() for ids in data) / len(data)


def largest_of_ranks(nbytes: int) -> str:
    largest = torch.tensor(nbytes)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return f"{largest.item() / MIB:.0f} MiB"


def tune(
    name: str, quantize: str | None, training: torch.Tensor, held_out: torch.Tensor, folder: str
) -> dict[str, str]:
    """Train adapters, save them in `folder`, and return the run's figures."""
    torch.manual_seed(0)  # both runs start from the same adapters
    layout = {"tp": 3, "gpu": "cpu", "mode": "train", "batch": ROWS, "seq": LENGTH, "recompute": "none"}
    model = fxshard.compile(name, lora=LORA_RANK, quantize=quantize, dtype="float32", **layout)
    optimizer = model.make_optimizer(torch.optim.AdamW, lr=LEARNING_RATE)
    before = loss_on(model, held_out)
    model.train()
    for step, ids in enumerate(training):
        if step == len(training) - 1:  # the step whose memory is measured
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            resident = proc_counter("status", "VmRSS")
        model.train_step(input_ids=ids, labels=ids)
        optimizer.step()
        optimizer.zero_grad()
    rise = proc_counter("status", "VmHWM") - resident
    weights = sum(x.nbytes for x in model.parameters())
    state = sum(x.nbytes for entry in optimizer.state.values() for x in entry.values())
    planned = model.plan.ranks[dist.get_rank()]
    model.save_pretrained(folder)
    return {
        "held-out loss before": f"{before:.4f}",
        "held-out loss after": f"{loss_on(model, held_out):.4f}",
        "weights": largest_of_ranks(weights),
        "peak, measured": largest_of_ranks(weights + state + rise),
        "peak, planned": largest_of_ranks(planned.peak_bytes - planned.memory.overhead),
    }


def reopened(name: str, folder: str) -> torch.nn.Module:
    """Return the adapter on bitsandbytes' own layers, as transformers and PEFT open it."""
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=settings, dtype="float32", device_map="cpu"
    )
    return peft.PeftModel.from_pretrained(base, folder)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    training, held_out = batches(args.model)
    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder)
        for quantize in (None, "nf4"):
            figures = tune(args.model, quantize, training[: args.steps], held_out, folder[0])
            if dist.get_rank() == 0:
                print(quantize or "float32", figures, flush=True)
        if dist.get_rank() == 0:
            print(
                f"the NF4 adapter without fxshard: {loss_on(reopened(args.model, folder[0]), held_out):.4f}"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
