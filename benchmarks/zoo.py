"""Splits every architecture of the installed transformers, and writes the table in docs/models.md.

python benchmarks/zoo.py [TYPE ...]     with types it only prints

Each is shrunk, given large random weights and split 3 x 2 with two microbatches. Its outputs, gradients and
generated tokens are compared with the unsplit model's, as `fxshard verify` does.
"""

import os
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

import fxshard
import fxshard.api
import fxshard.runtime.model
from fxshard.frontend.example_inputs import example_inputs
from fxshard.frontend.load.open_model import open_model
from fxshard.frontend.load.reference_model import without_randomness
from fxshard.frontend.load.tasks import TASKS
from fxshard.verify import compare

PAGE = Path(__file__).parents[1] / "docs/models.md"
MARK = "<!-- The rest of this page is written by `make zoo`. -->"
MOST_SECONDS, MOST_PARAMETERS, MOST_BYTES = 120, 30_000_000, 6 * 2**30
MAPPINGS = {
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "masked-lm": "MASKED_LM",
    "ctc": "CTC",
    "speech-seq2seq": "SPEECH_SEQ_2_SEQ",
    "causal-lm": "CAUSAL_LM",
    "image": "IMAGE_CLASSIFICATION",
}
LAYERS = 2
# By the ending of a setting's name; the first match counts.
SMALL = {
    "vocab_size": 211, "key_value_heads": 2, "kv_heads": 2, "key_heads": 2, "heads": 4, "n_head": 4,
    "head_dim": 16, "d_kv": 16, "d_head": 16, "head_size": 16, "rotary_dim": 8, "lora_rank": 16,
    "hidden_size": 64, "d_model": 64, "n_embd": 64, "embedding_size": 64, "embed_dim": 64, "emb_dim": 64,
    "proj_dim": 64, "intermediate_size": 88, "ffn_dim": 88, "d_ff": 88, "d_inner": 88, "dff": 88,
    "hidden_layers": LAYERS, "num_layers": LAYERS, "coder_layers": LAYERS, "n_layer": LAYERS,
    "n_layers": LAYERS,
    "per_tok": 2, "moe_topk": 2, "shared_experts": 1, "experts": 4, "n_group": 1, "topk_group": 1,
    "first_k_dense_replace": 1, "state_size": 8, "d_state": 8, "position_embeddings": 64, "n_positions": 64,
}  # fmt: skip


def shrunk(config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and isinstance(value, dict):
            settings[name] = shrunk(getattr(config, name)) | {"model_type": value.get("model_type")}
        elif name.endswith("_token_id") and isinstance(value, int) and value > 2:
            settings[name] = 0 if "pad" in name else 2
        elif name in ("layer_types", "mlp_layer_types") and isinstance(value, list):
            settings[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif name == "conv_dim":
            settings[name] = [16] * len(value)
        elif type(value) is int and (ending := next((e for e in SMALL if name.endswith(e)), None)):
            settings[name] = min(value, SMALL[ending])
    if "kv_lora_rank" in settings:  # latent attention
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings = {name: value for name, value in settings.items() if "head_dim" not in name}
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        settings["decoder_start_token_id"] = 0
    return settings


def small_model(kind: str, task: str) -> torch.nn.Module:
    auto = getattr(transformers, TASKS[task].auto)
    config = transformers.AutoConfig.for_model(kind, **shrunk(transformers.AutoConfig.for_model(kind)))
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = without_randomness(auto.from_config(config)).eval()
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.is_floating_point()):
            weight += torch.randn_like(weight) * (weight[0].numel() ** -0.5 / 2 if weight.dim() > 1 else 0.1)
    return model


def outcome(check: Any) -> str:
    try:
        failed = [each for each in check() if not each.ok]
    except fxshard.FxshardError as error:
        print(f"  {error}"[:300], file=sys.stderr)
        return "refused"
    except TimeoutError:
        return "too slow"
    except Exception:
        traceback.print_exc(-3)
        return "CRASHED"
    if failed:
        print(" ", failed, file=sys.stderr)
    return "WRONG" if failed else "yes"


def _time_is_up(*_: Any) -> None:
    raise TimeoutError


def row(entry: tuple[str, str], dtype: torch.dtype = torch.float32) -> list[str]:
    """Type, task, the fullest rank's share, and the three outcomes. A dash: the unsplit model fails too."""
    kind, task = entry
    signal.signal(signal.SIGALRM, _time_is_up)
    signal.alarm(MOST_SECONDS)
    try:
        model = small_model(kind, task).to(dtype)
        source = open_model(model, task=task, dtype=None, trust_remote_code=False, weights=False)
        inputs = {labels: example_inputs(source, batch=3, seq=12, labels=labels) for labels in (False, True)}
        with torch.no_grad():
            assert model(**inputs[False]).logits.isfinite().all()
    except Exception:
        return [kind, task, "", "-", "-", "-"]
    made: list[Any] = []

    def outputs() -> Any:
        layout = {"gpus": 6, "tp": 3, "pp": 2, "microbatches": 2, "objective": "memory"}
        made.append(fxshard.compile(model, task=task, batch=3, seq=12, **layout))
        return compare(made[0], model, inputs[False])

    def in_mode(mode: str) -> str:
        try:
            if mode == "train":
                model.train()(**inputs[True]).loss.backward()
                assert all(w.grad is None or w.grad.isfinite().all() for w in model.parameters())
            else:
                prompt = {key: x for key, x in inputs[False].items() if key != "decoder_input_ids"}
                model.eval().generate(**prompt, max_new_tokens=2)
        except Exception:
            return "-"
        return outcome(lambda: compare(made[0], model, inputs[mode == "train"], mode)) if made else found[0]

    found = [outcome(outputs)]
    tokens = in_mode("generate")  # first, since training moves running statistics
    found += [in_mode("train"), tokens]
    if (
        "WRONG" in found and dtype != torch.float64
    ):  # rounding can flip a ReLU, which float64 all but rules out
        again = row(entry, torch.float64)
        if again[3:] == [word.replace("WRONG", "yes") for word in found]:
            found = [word.replace("WRONG", "in float64") for word in found]
    held = (
        max(rank.memory.weights - sum(b.nbytes for b in model.buffers()) for rank in made[0].plan.ranks)
        if made
        else 0
    )
    return [kind, task, f"{held / sum(w.nbytes for w in model.parameters()):.0%}" if made else "", *found]


def isolated(entry: tuple[str, str]) -> list[str]:
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        try:
            return process.submit(row, entry).result()
        except BrokenExecutor:
            return [*entry, "", "CRASHED", "-", "-"]


def page(rows: list[list[str]]) -> str:
    ran = [each for each in rows if each[3] != "-"]
    lines = [MARK, "", f"## Architectures in transformers {transformers.__version__}", ""]
    for i, name in enumerate(("Outputs", "Gradients", "Generated tokens"), 3):
        counts = Counter(each[i] for each in ran if each[i] != "-")
        rest = "".join(f", {n} {word}" for word, n in counts.items() if word != "yes")
        lines.append(f"- {name}: {counts['yes']} of {counts.total()} match{rest}.")
    lines.append(f"- Not tried: {len(rows) - len(ran)} of {len(rows)} types.")
    lines += ["", "| Type | Task | Fullest of 6 ranks | Outputs | Gradients | Tokens |", "|---" * 6 + "|"]
    lines += [f"| {' | '.join(each)} |" for each in ran]
    left = ", ".join(each[0] for each in rows if each[3] == "-")
    return "\n".join(
        [*lines, "", f"Not tried, because the sweep has no small working config for them: {left}.", ""]
    )


def main(only: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))  # an error, where the system would kill
    tasks: dict[str, str] = {}
    for task, name in MAPPINGS.items():
        tasks = dict.fromkeys(getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES"), task) | tasks
    entries = sorted((kind, task) for kind, task in tasks.items() if not only or kind in only)
    rows = []
    row(("gpt2", "causal-lm"))  # loads what every process would
    signal.alarm(0)
    with ThreadPoolExecutor(int(os.environ.get("JOBS", 2))) as threads:
        for found in threads.map(isolated, entries):
            print(*found, sep="\t", flush=True)
            rows.append(found)
    if not only:
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + page(sorted(rows)))
    return any(word.isupper() for each in rows for word in each[3:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
