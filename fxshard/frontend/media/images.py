"""The forms in which transformers' models take images, with sizes from the config.

They go by the names of the arguments of `forward`, which transformers keeps alike across its models. Where
the names leave several forms open, the model is asked which one it takes (medium.py).
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.image_processing_utils import select_best_resolution

from fxshard.frontend.media.form import Amount, Form
from fxshard.frontend.signatures import first_widths, forward_parameters, tower_setting

DEFAULT_SIDE = 448
_DEFAULT_PATCH = 16
_TOWERS = ("vision_config", "encoder", "encoder_config", "vq_config")
_MERGE_SIZES = (
    "spatial_merge_size",
    "merge_size",
    "pooling_kernel_size",
    "merge_kernel_size",
    "downsample_factor",
)
_GRIDS = {"image_grid_thw", "image_grid_hw"}
_PATCH_PLACES = {"image_position_ids", "spatial_shapes"}
_POOLED_SIDE = 2  # of the squares of patches that a pooling table joins
_QUESTION_LENGTH = 4


class ImageForms:
    """Makes square images of random pixels for one model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config, self._names = model.config, forward_parameters(model).keys()
        self._setting = partial(tower_setting, model.config, _TOWERS)
        self._channels = self._setting("num_channels", "in_channels") or 3
        self._first_widths = first_widths(model)
        self._patch = self._setting("patch_size", "spatial_patch_size") or _DEFAULT_PATCH
        self._merge = self._setting(*_MERGE_SIZES) or 1
        self.own_size = self._setting("image_size", "resolution")
        self.step = self._patch * self._merge  # a side is a multiple of this

    @property
    def default_size(self) -> int:
        return self.own_size or DEFAULT_SIDE

    def size_for(self, tokens: int) -> int:
        """Return the side that gives at most so many tokens, if each square of merged patches gives one."""
        return self.own_size or math.isqrt(tokens) * self.step

    def candidates(self) -> Iterator[Form]:
        """Yield the forms that suit the model's arguments, the likeliest first."""
        if "flattened_patches" in self._names:
            yield self._numbered_patches
        elif self._names & _GRIDS:
            yield from self._packed_forms()
        elif "target_sizes" in self._names:
            yield self._strip
        elif "aspect_ratio_ids" in self._names:
            yield self._padded_tiles
        elif "image_token_pooling" in self._names:
            yield self._pooled_patches
        elif getattr(self._config, "image_grid_pinpoints", None):
            yield self._tiles
        else:
            if not self._names & _PATCH_PLACES:
                yield self._whole
                if "image_sizes" in self._names:
                    yield self._with_sizes
                yield from (self._by_row, self._masked_by_row)
            yield from (partial(self._patches, side) for side in dict.fromkeys((self._patch, self.step)))
            yield from self._packed_forms()

    def _packed_forms(self) -> Iterator[Form]:
        """Yield a form for each layout of a patch. Some models take a square of merged patches as one."""
        channels, frames = self._channels, self._setting("temporal_patch_size") or 1
        for side in dict.fromkeys((self._patch, self.step)):
            values = channels * side**2
            shapes = [(frames * values,), (values,), (channels, side, side), (frames, side, side, channels)]
            yield from (partial(self._packed_patches, side, shape) for shape in dict.fromkeys(shapes))
        yield from (partial(self._packed_patches, self._patch, (width,)) for width in self._first_widths)

    def _grid_side(self, amount: Amount, patch: int | None = None) -> int:
        """Return the patches along an image's side, rounded up to whole squares of those that are merged."""
        return math.ceil(amount.size / self.step) * self.step // (patch or self._patch)

    def _side(self, amount: Amount) -> int:
        return amount.size if amount.size == self.own_size else self._grid_side(amount) * self._patch

    def _taken(self, **arguments: Tensor) -> dict[str, Tensor]:
        return {name: x for name, x in arguments.items() if name in self._names}

    def _whole(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return [images, channels, height, width]."""
        side = self._side(amount)
        inputs = {"pixel_values": torch.randn(amount.total, self._channels, side, side, generator=rng)}
        if high_side := tower_setting(self._config, ("high_res_vision_config",), "image_size"):
            shape = (amount.total, self._channels, high_side, high_side)
            inputs |= self._taken(high_res_pixel_values=torch.randn(shape, generator=rng))
        return inputs | self._questions(amount.total)

    def _questions(self, count: int) -> dict[str, Tensor]:
        """Return the text with which a Q-Former picks an image's features, if the model has one."""
        return self._taken(qformer_input_ids=torch.ones(count, _QUESTION_LENGTH, dtype=torch.long))

    def _with_sizes(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        return self._whole(amount, rng) | {"image_sizes": torch.full((amount.total, 2), self._side(amount))}

    def _by_row(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return [rows, images, channels, height, width]."""
        pixels = self._whole(amount, rng)["pixel_values"]
        return {"pixel_values": pixels.unflatten(0, (amount.rows, amount.per_row))} | self._questions(
            amount.rows
        )

    def _masked_by_row(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        is_image = torch.ones(amount.rows, amount.per_row, dtype=torch.bool)
        return self._by_row(amount, rng) | self._taken(pixel_attention_mask=is_image)

    def _tiles(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return [images, tiles, channels, height, width]: a small view of each image, and its tiles."""
        tile = self.default_size
        height, width = select_best_resolution((amount.size, amount.size), self._config.image_grid_pinpoints)
        tiles = 1 + math.ceil(height / tile) * math.ceil(width / tile)
        return {
            "pixel_values": torch.randn(amount.total, tiles, self._channels, tile, tile, generator=rng),
            "image_sizes": torch.full((amount.total, 2), amount.size),
        }

    def _padded_tiles(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return [rows, images, tiles, channels, height, width], of which each image fills the first tile."""
        tile, tiles = self.default_size, self._setting("max_num_tiles") or 1
        images = (amount.rows, amount.per_row)
        return {
            "pixel_values": torch.randn(*images, tiles, self._channels, tile, tile, generator=rng),
            "aspect_ratio_ids": torch.ones(images, dtype=torch.long),
            "aspect_ratio_mask": (torch.arange(tiles) == 0).long().repeat(*images, 1),
        }

    def _packed_patches(
        self, patch: int, patch_shape: tuple[int, ...], amount: Amount, rng: torch.Generator
    ) -> dict[str, Tensor]:
        """Return the patches of all images one after another, with each image's grid."""
        side, count = self._grid_side(amount, patch), amount.total
        return self._taken(
            pixel_values=torch.randn(count * side**2, *patch_shape, generator=rng),
            image_grid_thw=torch.tensor([1, side, side]).repeat(count, 1),
            image_grid_hw=torch.full((count, 2), side),
            image_merge_sizes=torch.full((count,), self._merge),
        )

    def _strip(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return the patches of all images side by side, as one image that is one patch high."""
        side = self._grid_side(amount)
        width = amount.total * side**2 * self._patch
        return {
            "pixel_values": torch.randn(1, self._channels, self._patch, width, generator=rng),
            "target_sizes": torch.full((amount.total, 2), side, dtype=torch.int32),
        }

    def _patches(self, patch: int, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return [images, patches, values], with what says where each patch lies."""
        side, count = self._grid_side(amount, patch), amount.total
        positions = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)  # (x, y)
        return self._taken(
            pixel_values=torch.randn(count, side**2, self._channels * patch**2, generator=rng),
            image_position_ids=positions.repeat(count, 1, 1),
            spatial_shapes=torch.full((count, 2), side),
            pixel_attention_mask=torch.ones(count, side**2, dtype=torch.int32),
        )

    def _pooled_patches(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return `_patches`, with a table of those that make up each token. In it -1 stands for none."""
        side, count = self._grid_side(amount), amount.total
        pooled, spare = math.ceil(side / _POOLED_SIDE), -side % _POOLED_SIDE
        numbers = torch.nn.functional.pad(
            torch.arange(side**2).view(side, side), (0, spare, 0, spare), value=-1
        )
        table = (
            numbers.view(pooled, _POOLED_SIDE, pooled, _POOLED_SIDE).transpose(1, 2).reshape(pooled**2, -1)
        )
        patches = self._patches(self._patch, amount, rng)
        if "image_position_ids" in patches:  # beside such a table they have a time too
            patches["image_position_ids"] = torch.nn.functional.pad(patches["image_position_ids"], (1, 0))
        return patches | self._taken(
            image_token_pooling=table.repeat(count, 1),
            image_grids=torch.tensor([pooled, pooled, 0, 0]).repeat(count, 1),
            image_num_crops=torch.ones(count, dtype=torch.long),
        )

    def _numbered_patches(self, amount: Amount, rng: torch.Generator) -> dict[str, Tensor]:
        """Return [images, patches, 2 + values]. Each patch begins with its row and column, from 1."""
        side = self._grid_side(amount)
        positions = 1 + torch.cartesian_prod(torch.arange(side), torch.arange(side))
        width = self._setting("patch_embed_hidden_size") or self._channels * self._patch**2
        values = torch.randn(amount.total, side**2, width, generator=rng)
        return {"flattened_patches": torch.cat([positions.expand(amount.total, -1, -1), values], 2)}
