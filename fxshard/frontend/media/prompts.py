"""Ties images or sounds to rows of text."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fxshard.frontend.signatures import forward_parameters, parts_of, positive_setting

# How the names of a kind's tokens and methods begin. A model for videos alone takes images as their frames.
PREFIXES = {"image": ("image", "video"), "audio": ("audio",)}
_MARKERS = 2  # the tokens before and after an image's own
_OTHER_POSITIONS = 3  # one of padding at the start, and at the end a token with a label after it
# The arguments that are 1 at an image's positions and 0 at those of text.
_IMAGE_MARKS = ("mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")
# The arguments that say which images each position attends to, where those have no place in the text.
_CROSS_MASKS = {"cross_attention_mask", "image_attention_mask"}


def least_seq(tokens: int, per_row: int) -> int:
    """Return the length of the shortest row that holds `per_row` images of so many tokens."""
    return per_row * (tokens + _MARKERS) + _OTHER_POSITIONS if tokens else 1


def most_tokens(seq: int, per_row: int) -> int:
    """Return the tokens that each of `per_row` images may have in a row of length `seq`."""
    return (seq - _OTHER_POSITIONS) // per_row - _MARKERS


def attends_across(model: PreTrainedModel) -> bool:
    """Return whether a mask says which of a row's images each of its tokens attends to."""
    return bool(forward_parameters(model).keys() & _CROSS_MASKS)


def has_places(model: PreTrainedModel, kind: str) -> bool:
    """Return whether a model puts the features of an image or a sound in the place of tokens."""
    names = forward_parameters(model).keys()
    if "input_ids" not in names or (kind == "image" and attends_across(model)):
        return False
    return "image_embeds_position_mask" in names or _placeholder_token(model, kind) is not None


def tied_to_text(
    model: PreTrainedModel, kind: str, media: dict[str, Tensor], tokens: int, per_row: int, ids: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the arguments for rows of text that have `per_row` of `media` each, and a mask of their places.

    Each image has a token before and after its own: the config's marker, or else one of text.
    """
    ids, is_placed = ids.clone(), torch.zeros_like(ids, dtype=torch.bool)
    before, after = (_marker(model, kind, end) for end in ("start", "end"))
    for index in range(per_row if tokens else 0):
        start = 2 + index * (tokens + _MARKERS)
        is_placed[:, start : start + tokens] = True
        for position, marker in ((start - 1, before), (start + tokens, after)):
            if marker is not None:
                ids[:, position] = marker
    if (placeholder := _placeholder_token(model, kind)) is not None:
        ids[is_placed] = placeholder
    arguments = {"input_ids": ids}
    if kind == "image":
        arguments |= {name: is_placed.long() for name in _IMAGE_MARKS if tokens}
        arguments["image_attention_mask"] = torch.ones(*ids.shape, per_row, dtype=torch.long)
        if (tiles := media.get("aspect_ratio_mask")) is not None:
            arguments["cross_attention_mask"] = tiles[:, None].repeat(1, ids.shape[1], 1, 1)
        arguments["bbox"] = torch.zeros(*ids.shape, 4)  # where on the page each token is
    names = forward_parameters(model)
    return {name: x for name, x in arguments.items() if name in names} | media, is_placed


def _placeholder_token(model: PreTrainedModel, kind: str) -> int | None:
    """Return the token whose embedding the features of an image or a sound replace."""
    keys = [f"{prefix}_{end}" for prefix in PREFIXES[kind] for end in ("patch_id", "token_id", "token_index")]
    holders = [*parts_of(model.config), getattr(model.base_model, "vocabulary_mapping", None)]
    tokens = (getattr(holder, key, None) for key in keys for holder in holders)
    return next((token for token in tokens if isinstance(token, int)), None)


def _marker(model: PreTrainedModel, kind: str, end: str) -> int | None:
    """Return the token that marks the start or the end of an image or a sound, if the vocabulary has it."""
    prefixes = ("vision", "image") if kind == "image" else ("audio",)
    token = positive_setting(model.config, *(f"{prefix}_{end}_token_id" for prefix in prefixes))
    vocabulary = positive_setting(model.config.get_text_config(), "vocab_size") or 0
    return token if token and token < vocabulary else None
