"""Makes a model type's default config small, by what its settings' names mean in most types."""

import re
from typing import Any

Settings = dict[str, Any]

VOCABULARY, WIDTH, HEADS, HEAD_WIDTH, INNER_WIDTH, LAYERS = 211, 64, 4, 16, 88, 2
PATCH, IMAGE = 8, 32
# The most that a whole number may be, by the ending of its setting's name. The first match counts.
LIMITS = {
    r"additional_vocab_size": 8,
    r"vocab_size(_base|_per_layer_input)?|_vocab": VOCABULARY,
    r"codebook_size|num_embeddings": 32,
    r"(key_value|kv|key)_heads": 2,
    r"heads|n_head": HEADS,
    r"qk_(nope|rope)_head_dim|rotary_dim": HEAD_WIDTH // 2,
    r"head_?dim|d_kv|d_head|dim_head|head_size|query_pre_attn_scalar": HEAD_WIDTH,
    r"rank|hidden_size_per_layer_input": 16,
    r"intermediate_size(_mlp)?|ffn_dim|mlp_dim|d_ff|dim_ff|d_inner|dff": INNER_WIDTH,
    r"ffn_hidden_size|expert_dim|feed_forward_size": INNER_WIDTH,
    r"hidden_size|d_model|n_embd|embedding_size|emb(ed|edding)?_dim|emb_size|proj(ection)?_(dim|size)": WIDTH,
    r"hidden_dim|^dim|(output|out|_in)_dim|lru_width|d_latents": WIDTH,
    r"(output|latent|base|conv|initial)_channels?": 32,
    r"experts_per_tok(en)?|moe_topk|moe_k": 2,
    r"shared_experts|n_groups?|expert_group|topk_group|first_k_dense_replace|num_res_blocks": 1,
    r"experts|expert_num": 4,
    r"state_size|d_state": 8,
    r"^(mamba_|attention_)?chunk_size|attention_window|^block_size|^sliding_window(_size)?": 8,
    r"sinkhorn_iters": 2,
    r"max_position_embeddings|n_positions": 256,
    r"query_tokens|latent_query_num|_latents|mm_tokens_per_image": 4,
    r"^(num_patches|num_position_embeddings|image_seq_length|num_image_tokens)": (IMAGE // PATCH) ** 2,
    r"pos_emb_(height|width)|posemb_grid_size": IMAGE // PATCH,
    r"^patch_size": PATCH,
    r"num_filters": 4,
    r"max_(image|img)_size": 2 * IMAGE,
    r"max_source_positions": 16,
}
# Some default configs leave these out, though their models need them.
_UNSET = {
    "vocab_size": VOCABULARY, "head_dim": HEAD_WIDTH, "num_key_value_heads": 2, "num_experts_per_tok": 2,
    "n_routed_experts": 4, "n_shared_experts": 1, "indexer_n_heads": HEADS, "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD_WIDTH, "indexer_budget": 8, "indexer_compress_ratio": 4,
}  # fmt: skip
_LAYER_COUNT = re.compile(
    r"(hidden_|num_|coder_|n_|global_|prediction_|^)layers$|n_layer$|depth$|num_blocks$|layers_per_stack$|attends_per_block$"
)
_LAYER_INDICES = re.compile(r"(_indexes|_layer_ids|cross_attention_layers|layers_indices|target_layers)$")
_DERIVED = ("out_features", "out_indices", "stage_names", "qk_head_dim")  # a config works them out again
_TOKEN = re.compile(r"_(token_id|token_index|id)$")
_TEXT_TOKEN = re.compile(r"(bos|eos|sep|cls|decoder_start)_token_id$")
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)$")


def shrunk(settings: Settings, tokens: dict[object, int] | None = None) -> Settings:
    """Return a config's settings, made small. `tokens` has the special tokens that are renumbered so far."""
    tokens = {} if tokens is None else tokens
    small = {name: _small_value(name, x, tokens) for name, x in settings.items() if name not in _DERIVED}
    small |= _fewer_layers(settings, small)
    if isinstance(size := settings.get("image_size"), int | list | tuple):
        side = IMAGE if "patch_size" in settings else 2 * IMAGE  # a CNN halves it five times
        small["image_size"] = side if isinstance(size, int) else [side, side]
    if settings.get("kv_lora_rank"):  # latent attention has no groups of heads
        small["num_key_value_heads"] = small["num_attention_heads"]
        if settings.get("head_dim", 0) == settings.get("qk_rope_head_dim"):
            small["head_dim"] = small["qk_rope_head_dim"]
    if "global_attn_indexes" in settings or "fullatt_block_indexes" in settings:
        small["window_size"] = 2 if "global_attn_indexes" in settings else 2 * PATCH  # in patches, or pixels
    if "mamba_n_heads" in settings:  # its heads make up twice the width
        small["mamba_d_head"] = 2 * WIDTH // HEADS
    if "vision_config" in settings and small.get("text_config"):
        _fit_rotary_sections(small["text_config"])
    if settings.get("is_encoder_decoder") and settings.get("decoder_start_token_id") is None:
        small["decoder_start_token_id"] = 0
    return small


def _small_value(name: str, value: Any, tokens: dict[object, int]) -> Any:
    if name in ("id2label", "label2id", "rope_parameters") or not isinstance(name, str):
        return value
    if value is None and name in _UNSET:
        return _UNSET[name]
    if isinstance(value, dict):
        return shrunk(value, tokens)
    if _TOKEN.search(name) and "layer" not in name:
        return _small_token(name, value, tokens)
    if isinstance(value, list | tuple) and value:
        return _small_list(name, list(value))
    if type(value) is int:
        if _LAYER_COUNT.search(name):
            return min(value, LAYERS)
        return min(value, next((most for end, most in LIMITS.items() if re.search(f"({end})$", name)), value))
    return value


def _small_token(name: str, token: Any, tokens: dict[object, int]) -> Any:
    """Move a special token into the small vocabulary. Those that mark images or sound stay distinct."""
    if isinstance(token, list):
        token = token[0]
    if token is None and _PLACEHOLDER.search(name):
        return tokens.setdefault(name.partition("_")[0], VOCABULARY - 1 - len(tokens))
    if not isinstance(token, int) or token <= 2:
        return token
    if name == "pad_token_id":
        return 0
    return 2 if _TEXT_TOKEN.search(name) else tokens.setdefault(token, VOCABULARY - 1 - len(tokens))


def _small_list(name: str, values: list[Any]) -> list[Any]:
    if _LAYER_INDICES.search(name):
        return [0] if "deepstack" in name else [LAYERS - 1]
    if name in ("depths", "stage_num_blocks", "num_block_repeats", "n_attn_blocks", "block_sizes"):
        return [min(count, 1) for count in values]
    if name == "hidden_sizes" and max(values) >= 512 and not any(width % 64 for width in values):
        return [max(width // 8, 32) // 32 * 32 for width in values]
    if name == "conv_dim":
        return [16] * len(values)
    if name == "channel_multiplier":
        return [1, 2]
    if name == "patch_size" and len(values) == 2:
        return [PATCH, PATCH]
    if name == "vision_feature_layer":
        return [-1, -2]
    if name == "image_grid_pinpoints":
        return [[IMAGE, 2 * IMAGE], [2 * IMAGE, IMAGE], [2 * IMAGE, 2 * IMAGE]]
    return [] if name.endswith("suppress_tokens") else values


def _fewer_layers(settings: Settings, small: Settings) -> Settings:
    """Return the settings that keep one layer of each kind, of a config that lists its layers."""
    kinds = (
        settings.get("layer_types") or settings.get("layers_block_type") or settings.get("mlp_layer_types")
    )
    count = len(kinds) if isinstance(kinds, list) else settings.get("num_hidden_layers")
    lists = {
        name: values
        for name, values in small.items()
        if isinstance(values, list)
        and len(values) == count
        and (count > 5 or name.endswith(("types", "type")))
    }
    if not lists:
        return {}
    kept = {0}
    for values in lists.values():
        for layer, kind in enumerate(values):
            if isinstance(kind, str) and kind not in (values[each] for each in kept):
                kept.add(layer)
    layers = sorted(kept if len(kept) > 1 else range(min(count, LAYERS)))
    fewer: Settings = {name: [values[layer] for layer in layers] for name, values in lists.items()}
    if "num_hidden_layers" in settings:
        fewer["num_hidden_layers"] = len(layers)
    if own := small.get("per_layer_config"):
        fewer["per_layer_config"] = {
            layers.index(int(at)): each for at, each in own.items() if int(at) in layers
        }
    return fewer


def _fit_rotary_sections(text: Settings) -> None:
    """Divide a small head's frequencies among the three axes of a video, as 3 + 3 + 2 of 8."""
    rope = text.get("rope_parameters") or {}
    if "rope_type" in rope:
        width = text.get("qk_rope_head_dim") or text.get("head_dim") or HEAD_WIDTH
        frequencies = int(width * rope.get("partial_rotary_factor", 1)) // 2
        third = (frequencies + 1) // 3
        text["rope_parameters"] = rope | {"mrope_section": [third, third, frequencies - 2 * third]}
