"""Tiny random transformers models for the tests of loading and saving."""

import torch
import transformers
from torch import nn

from fxshard.frontend.load.open_model import open_model
from fxshard.frontend.load.tasks import TASKS

_ENCODER = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 24}
_TEXT = _ENCODER | {"vocab_size": 50, "max_position_embeddings": 20}
_BOTH = {
    "d_model": 16,
    "vocab_size": 50,
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    },
}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SETTINGS = {
    "llama": _TEXT,
    "mixtral": _TEXT | {"num_key_value_heads": 2, "num_local_experts": 11},
    "gpt_oss": _TEXT
    | {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "num_key_value_heads": 2}
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "nomic_bert": _TEXT,
    "bert": _TEXT,
    "roberta": _TEXT,
    "gpt2": {
        "n_embd": 16,
        "n_head": 2,
        "n_layer": 1,
        "vocab_size": 50,
        "n_positions": 20,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 1, "vocab_size": 50} | _IDS,
    "bart": _BOTH | {"max_position_embeddings": 20},
    "m2m_100": _BOTH | {"max_position_embeddings": 20},
    "whisper": _BOTH | _IDS | {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 6},
    "speech_to_text": _BOTH | {"input_feat_per_channel": 8, "conv_channels": 16},
    "wav2vec2": _ENCODER
    | {
        "vocab_size": 50,
        "conv_dim": [8] * 7,
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    },
    "audio-spectrogram-transformer": _ENCODER | {"num_mel_bins": 16, "max_length": 26},
    "vit": _ENCODER | {"image_size": 16, "patch_size": 8},
    "clip": {
        "text_config": _TEXT | {"bos_token_id": 1, "eos_token_id": 49},
        "vision_config": _ENCODER | {"image_size": 8, "patch_size": 4},
        "projection_dim": 8,
    },
    "siglip2": {
        "text_config": _TEXT | {"bos_token_id": 1, "eos_token_id": 49},
        "vision_config": _ENCODER | {"num_patches": 4, "patch_size": 4},
    },
    "resnet": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
}


def config(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **SETTINGS[model_type] | changes)


def tiny(model_type, task, seed=0, **changes):
    torch.manual_seed(seed)
    model = getattr(transformers, TASKS[task].auto).from_config(config(model_type, **changes))
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.2)
    return model.eval()


def with_own_head(model):
    """As Flan-T5 is: an output table of its own under a config that says otherwise."""
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    return model


def opened(model, weights=False, **options):
    return open_model(
        model, weights=weights, **{"task": None, "dtype": None, "trust_remote_code": False} | options
    )
