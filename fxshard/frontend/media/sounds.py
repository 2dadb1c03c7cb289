"""The forms in which transformers' language models take sound, with sizes from the config."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fxshard.core.request import FRAMES_PER_SECOND
from fxshard.frontend.media.form import Amount, Form
from fxshard.frontend.signatures import first_widths, forward_parameters, tower_setting

_DEFAULT_FRAMES = 30 * FRAMES_PER_SECOND
_SAMPLES_PER_FRAME = 16_000 // FRAMES_PER_SECOND
_FRAMES_PER_POSITION = 2  # of a tower with a table of positions, whose second convolution has this stride
_FRAMES_PER_TOKEN = 8
_TOWERS = ("audio_config", "encoder_config")
_WIDTHS = ("num_mel_bins", "input_dim", "input_feat_size", "feature_size")
MASKS = ("feature_attention_mask", "input_features_mask", "padding_mask", "input_values_mask")


class SoundForms:
    """Makes sounds of random noise for one model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._names = forward_parameters(model).keys()
        self._setting = partial(tower_setting, model.config, _TOWERS)
        self._widths = list(dict.fromkeys(filter(None, [self._setting(*_WIDTHS), *first_widths(model)])))
        self._own_size = (self._setting("max_source_positions") or 0) * _FRAMES_PER_POSITION
        # A tower that attends within windows may take only whole ones.
        self.step = (self._setting("n_window") or 0) * _FRAMES_PER_POSITION or 1
        self.default_size = self._own_size or _DEFAULT_FRAMES

    def size_for(self, tokens: int) -> int:
        """Return a size that is likely to give so many tokens."""
        return self._own_size or tokens * _FRAMES_PER_TOKEN

    def candidates(self) -> Iterator[Form]:
        """Yield the forms that suit the model's arguments, the likeliest first."""
        shapes: list[tuple[int | None, ...]]
        if "input_features" in self._names:
            name, per_frame = "input_features", 1
            shapes = [shape for width in self._widths for shape in ((width, None), (None, width))]
        else:
            name, per_frame = "input_values", _SAMPLES_PER_FRAME
            shapes = [(None,), (1, None)]
        for masked in (False, True):  # some masks that may be left out count tokens, and not frames
            yield from (partial(self._noise, name, shape, per_frame, masked) for shape in shapes)

    def _noise(
        self,
        name: str,
        shape: tuple[int | None, ...],
        per_frame: int,
        masked: bool,
        amount: Amount,
        rng: torch.Generator,
    ) -> dict[str, Tensor]:
        """Return sounds of a `shape` in which None stands for time, with a mask that keeps all of it."""
        length = amount.size * per_frame
        inputs = {name: torch.randn(amount.total, *(size or length for size in shape), generator=rng)}
        masks = [mask for mask in MASKS if masked and mask in self._names]
        return inputs | {mask: torch.ones(amount.total, length, dtype=torch.long) for mask in masks}
