"""Small models with awkward sizes, batches for them, and comparisons with the unsplit model."""

import copy
import warnings

import torch
import transformers

import fxshard
from fxshard.frontend.load.reference_model import without_randomness
from fxshard.frontend.load.tasks import TASKS

VOCAB = 101
_IDS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_USUAL = _IDS | {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2, "intermediate_size": 70}
_BERT = _USUAL | {"max_position_embeddings": 40}
_GPT = _IDS | {"n_embd": 48, "n_head": 6, "n_layer": 2, "n_positions": 40}
_SIDES = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 2), ("attention_heads", 6), ("ffn_dim", 70)]
}
_DEBERTA = _BERT | {"pooler_hidden_size": 48, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
SPECS = {
    "llama": ("causal-lm", _USUAL | {"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 64}),
    "mistral": ("causal-lm", _USUAL | {"num_key_value_heads": 2, "sliding_window": 5}),
    "qwen3": ("causal-lm", _USUAL | {"num_key_value_heads": 3, "head_dim": 8}),
    "olmo2": ("causal-lm", _USUAL),
    "phi3": ("causal-lm", _USUAL | {"num_key_value_heads": 3}),
    "gpt2": ("causal-lm", _GPT),
    "gptj": ("causal-lm", _GPT | {"rotary_dim": 4}),
    "gpt_neox": ("causal-lm", _USUAL),
    "bloom": ("causal-lm", _IDS | {"hidden_size": 48, "n_head": 6, "n_layer": 2}),
    "falcon": ("causal-lm", _IDS | {"hidden_size": 56, "num_attention_heads": 7, "num_hidden_layers": 2}),
    "mixtral": (
        "causal-lm",
        _USUAL | {"num_key_value_heads": 2, "num_local_experts": 6, "intermediate_size": 72},
    ),
    "mamba": ("causal-lm", _IDS | {"hidden_size": 24, "num_hidden_layers": 2, "state_size": 4}),
    "t5": (
        "seq2seq",
        _IDS
        | {
            "d_model": 48,
            "num_heads": 6,
            "d_kv": 8,
            "d_ff": 70,
            "num_layers": 2,
            "decoder_start_token_id": 0,
            "feed_forward_proj": "gated-gelu",
        },
    ),
    "bart": ("seq2seq", _IDS | _SIDES | {"d_model": 48, "max_position_embeddings": 40}),
    "roberta": ("masked-lm", _BERT),
    "deberta": ("classify", _DEBERTA),
    "deberta-v2": ("classify", _DEBERTA | {"position_buckets": 8}),
    "wav2vec2": (
        "ctc",
        _USUAL | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    ),
    "vit": ("image", _USUAL | {"image_size": 16, "patch_size": 8}),
    "resnet": (
        "image",
        {"embedding_size": 6, "hidden_sizes": [8, 12], "depths": [1, 1], "layer_type": "basic"},
    ),
}

# Their traces are slow, so they are not among the kinds that every test tries.
RECURRENT = {
    "mamba2": _IDS
    | {"hidden_size": 24, "num_hidden_layers": 1, "num_heads": 6, "head_dim": 8, "n_groups": 1}
    | {"state_size": 5, "chunk_size": 4},
    "qwen3_5_text": _USUAL
    | {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "num_key_value_heads": 2, "head_dim": 8}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 6, "linear_value_head_dim": 5, "use_cache": False},
}
_KINDS = SPECS | {kind: ("causal-lm", settings) for kind, settings in RECURRENT.items()}


def build(kind, task=None, quiet=True, **changes):
    """With large weights and biases, under which a wrong split can't pass for rounding."""
    task, settings = task or _KINDS[kind][0], _KINDS[kind][1] | changes
    torch.manual_seed(0)
    model = getattr(transformers, TASKS[task].auto).from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.1)
    return (without_randomness(model) if quiet else model).eval()


def batch(kind, rows=4, length=9, labels=False, task=None):
    """Row `i` has `i` padded positions, as far as its length allows."""
    rng, task = torch.Generator().manual_seed(100 * rows + length), task or _KINDS[kind][0]
    ids = torch.randint(3, VOCAB, (rows, length), generator=rng)
    mask = (torch.arange(length) < (length - torch.arange(rows)).clamp(min=1)[:, None]).long()
    targets = ids.roll(1, 1).masked_fill(mask == 0, -100)
    inputs = {
        "input_ids": ids,
        "attention_mask": mask.flip(1) if task == "causal-lm" and not labels else mask,
    }
    if task == "image":
        inputs = {"pixel_values": torch.randn(rows, 3, 16, 16, generator=rng)}
    if task == "ctc":
        inputs = {"input_values": torch.randn(rows, 400 + 700 * length, generator=rng)}
    if labels:
        return inputs | {"labels": ids[:, 0] % 2 if task in ("classify", "image") else targets}
    return inputs | ({"decoder_input_ids": ids[:, : length // 2 + 1]} if task == "seq2seq" else {})


def split(model, plan=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is no CUDA")
        short = {} if plan or "example_inputs" in options else {"seq": 16}
        return fxshard.compile(model, plan, **short | options)


def assert_near(got, want, share=2e-4, floor=0.0):
    torch.testing.assert_close(got, want, rtol=0, atol=share * max(want.abs().max().item(), floor))


def assert_same_outputs(sharded, model, inputs):
    with torch.no_grad():
        assert_near(sharded(**inputs).logits, model(**inputs).logits)


def assert_same_gradients(sharded, model, *batches, ordinary=False):
    """Gradients add up over the batches."""
    model = copy.deepcopy(model).train()
    sharded.train().zero_grad()
    for inputs in batches:
        want = model(**inputs).loss
        want.backward()
        got = sharded(**inputs).loss if ordinary else sharded.train_step(**inputs)
        if ordinary:
            got.backward()
        assert_near(got.detach(), want.detach())
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    floor, found = max(grad.abs().max().item() for grad in grads.values()) / 100, sharded.full_gradients()
    for name, got in found.items():
        assert_near(got, grads.get(name, torch.zeros_like(got)), 1e-3, floor)
    return model


def fullest_share(sharded, model):
    held = (sum(weight.numel() for weight in graph.parameters()) for graph in sharded.graphs.values())
    return max(held) / sum(weight.numel() for weight in model.parameters())


def collectives(graph_module):
    names = (getattr(node.target, "__name__", "") for node in graph_module.graph.nodes)
    return [name for name in names if name in ("all_reduce", "all_gather")]
