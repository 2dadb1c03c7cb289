"""The forms in which transformers' language models take sound, with sizes from the config."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fxshard.frontend.media.form import Amount, Form
from fxshard.frontend.signatures import forward_parameters, tower_setting

_DEFAULT_FRAMES = 3000  # 30 seconds
_SAMPLES_PER_FRAME = 160  # at 16 kHz
_FRAMES_PER_POSITION = 2  # of a tower with a table of positions, whose second convolution has this stride
_TOWERS = ("audio_config", "encoder_config")
_WIDTHS = ("num_mel_bins", "input_dim", "input_feat_size", "feature_size")
_MASKS = ("feature_attention_mask", "input_features_mask", "padding_mask", "input_values_mask")


class SoundForms:
    """Makes sounds of random noise for one model."""

    step = 1

    def __init__(self, model: PreTrainedModel) -> None:
        self._names = forward_parameters(model).keys()
        self._setting = partial(tower_setting, model.config, _TOWERS)
        positions = self._setting("max_source_positions")
        self.own_size = positions and positions * _FRAMES_PER_POSITION
        self.default_size = self.own_size or _DEFAULT_FRAMES

    def candidates(self) -> Iterator[Form]:
        """Yield the forms that suit the model's arguments, the likeliest first."""
        if "input_features" in self._names:
            name, width, per_frame = "input_features", self._setting(*_WIDTHS) or 1, 1
            shapes = [(width, None), (None, width)]
        else:
            name, per_frame = "input_values", _SAMPLES_PER_FRAME
            shapes = [(None,), (1, None)]
        for masked in (True, False):
            for shape in shapes:
                yield partial(self._noise, name, shape, per_frame, masked)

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
        masks = [mask for mask in _MASKS if masked and mask in self._names]
        return inputs | {mask: torch.ones(amount.total, length, dtype=torch.long) for mask in masks[:1]}
