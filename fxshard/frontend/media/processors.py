"""Makes images and sounds with transformers' processors, where the libraries that they need are installed."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from fxshard.core.request import FRAMES_PER_SECOND
from fxshard.frontend.media.form import Amount, Form
from fxshard.frontend.media.sounds import MASKS
from fxshard.frontend.signatures import forward_parameters
from fxshard.frontend.trace.aliases import Tree


def processor_form(model: PreTrainedModel, kind: str, settings: Mapping[str, object]) -> Form | None:
    """Return the form of the processor with these settings, or with none of the model type's default one.

    This gives None if transformers can't build it. A processor's own Python files are never run.
    """
    auto = "AutoImageProcessor" if kind == "image" else "AutoFeatureExtractor"
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:  # such as Pillow being absent
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings), encoding="utf-8")
        processor = getattr(transformers, auto).from_pretrained(
            folder, config=model.config, trust_remote_code=False
        )
        return partial(
            _images if kind == "image" else _sounds, processor, frozenset(forward_parameters(model))
        )
    return None


def _images(
    processor: Tree, names: frozenset[str], amount: Amount, rng: torch.Generator
) -> dict[str, Tensor]:
    shape = (amount.rows, amount.per_row, amount.size, amount.size, 3)
    pixels = torch.randint(256, shape, generator=rng, dtype=torch.uint8).numpy()
    made = processor([list(row) for row in pixels], return_tensors="pt", input_data_format="channels_last")
    if "input_ids" in names:  # the mask of that name is then the text's
        made.pop("attention_mask", None)
    return {name: torch.as_tensor(x) for name, x in made.items() if name in names}


def _sounds(
    processor: Tree, names: frozenset[str], amount: Amount, rng: torch.Generator
) -> dict[str, Tensor]:
    rate = processor.sampling_rate
    samples = torch.randn(amount.total, amount.size * rate // FRAMES_PER_SECOND, generator=rng).numpy()
    made = processor(list(samples), sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
    if (mask := made.pop("attention_mask", None)) is not None:
        made |= {name: mask for name in MASKS if name in names and name not in made}
    return {name: torch.as_tensor(x) for name, x in made.items() if name in names}
