"""Puts the places of images or sounds into rows of text."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fxshard.frontend.media.medium import Medium, placeholder_token
from fxshard.frontend.signatures import forward_parameters, positive_setting

# The arguments that are 1 at an image's positions and 0 at those of text.
_IMAGE_MARKS = ("mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")


def with_places(
    model: PreTrainedModel, medium: Medium, per_row: int, ids: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the arguments that tie `per_row` images or sounds to each row of tokens, and where they lie.

    The first position is left for padding. Each image has a token before and after its own: the config's
    marker, or else one of text.
    """
    ids, is_placed = ids.clone(), torch.zeros_like(ids, dtype=torch.bool)
    prefixes = ("vision", "image") if medium.kind == "image" else ("audio",)
    before = positive_setting(model.config, *(f"{prefix}_start_token_id" for prefix in prefixes))
    after = positive_setting(model.config, *(f"{prefix}_end_token_id" for prefix in prefixes))
    for index in range(per_row if medium.tokens else 0):
        start = 2 + index * (medium.tokens + 2)
        stop = start + medium.tokens
        is_placed[:, start:stop] = True
        for position, token in ((start - 1, before), (stop, after)):
            if token is not None and token < len(model.get_input_embeddings().weight):
                ids[:, position] = token
    if (placeholder := placeholder_token(model, medium.kind)) is not None:
        ids[is_placed] = placeholder
    names = forward_parameters(model)
    marks = {name: is_placed.long() for name in _IMAGE_MARKS if name in names and medium.kind == "image"}
    return {"input_ids": ids, **marks}, is_placed
