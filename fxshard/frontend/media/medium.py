"""Finds how a model takes an image or a sound beside its text, by asking the model itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fxshard.core.errors import FxshardError, first_line
from fxshard.core.torch_private import tree_leaves
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import AUDIO_TEXT, IMAGE_TEXT, transformers_model
from fxshard.frontend.media.dry_run import with_fake_weights
from fxshard.frontend.media.form import Amount, Form
from fxshard.frontend.media.images import ImageForms
from fxshard.frontend.media.sounds import SoundForms
from fxshard.frontend.signatures import AUDIO_INPUTS, IMAGE_INPUTS, forward_parameters, input_dtype, parts_of

_KINDS = {IMAGE_TEXT: "image", AUDIO_TEXT: "audio"}
_MARKERS = 2  # the tokens before and after an image's own
_LEAST_TEXT = 3  # a position of padding, and a token with a label after it


@dataclass(frozen=True)
class Medium:
    """The image or the sound of one size that a model takes."""

    kind: str  # image or audio, as in transformers' names
    form: Form
    size: int  # as in `Amount`
    tokens: int  # the positions that it takes in the text; 0 where the text attends to it from outside

    def least_seq(self, per_row: int) -> int:
        """Return the length of the shortest row that holds so many."""
        return per_row * (self.tokens + _MARKERS) + _LEAST_TEXT if self.tokens else 1

    def inputs(self, model: nn.Module, rows: int, per_row: int, rng: torch.Generator) -> dict[str, Tensor]:
        dtype, made = input_dtype(model), self.form(Amount(rows, per_row, self.size), rng)
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in made.items()}


class NoForm(FxshardError):
    """A model takes none of the images or sounds that were tried."""


def kind_of(source: Source) -> str | None:
    """Return what a model takes beside text for its task: image, audio, or None."""
    model, kind = transformers_model(source.meta_model), _KINDS.get(source.task or "")
    names = IMAGE_INPUTS if kind == "image" else AUDIO_INPUTS
    return kind if model is not None and forward_parameters(model).keys() & names else None


def placeholder_token(model: PreTrainedModel, kind: str) -> int | None:
    """Return the token whose embedding an image's or a sound's features replace."""
    keys = (f"{kind}_token_id", f"{kind}_token_index")
    tokens = (getattr(part, key, None) for part in parts_of(model.config) for key in keys)
    return next((token for token in tokens if isinstance(token, int)), None)


@cpu_as_default()
def find_medium(source: Source, size: int | None, per_row: int, seq: int | None) -> Medium:
    """Return the image or the sound of a size that a model takes, or of its own size if it takes no other.

    Without a `size` it has the default one, or if the model allows, a smaller one of which `seq` holds
    `per_row`.
    """
    model, kind = transformers_model(source.meta_model), kind_of(source)
    assert model is not None and kind is not None
    forms = ImageForms(model) if kind == "image" else SoundForms(model)
    with with_fake_weights(model) as fake:
        first_error = None
        for medium in _trials(kind, forms, size):
            try:
                medium = replace(medium, tokens=_count_tokens(fake, medium))
            except Exception as error:  # the model's code may fail in any way
                first_error = first_error or error
                continue
            return medium if size or not seq else _shrunk(fake, medium, forms.step, per_row, seq)
    raise NoForm(
        f"Can't infer the {kind} inputs of {source.name}: {first_line(first_error)} "
        "Pass example_inputs= in Python."
    ) from first_error


def _trials(kind: str, forms: ImageForms | SoundForms, size: int | None) -> Iterator[Medium]:
    for tried_size in dict.fromkeys([size or forms.default_size, forms.default_size]):
        for form in forms.candidates():
            yield Medium(kind, form, tried_size, tokens=0)


def _shrunk(fake: nn.Module, medium: Medium, step: int, per_row: int, seq: int) -> Medium:
    """Return a smaller medium of which `seq` holds `per_row`, or the medium itself if there is none."""
    smaller, room = medium, (seq - _LEAST_TEXT) // per_row - _MARKERS
    while room > 0 and smaller.tokens > room:
        share = room / smaller.tokens
        size = int(smaller.size * (math.sqrt(share) if medium.kind == "image" else share)) // step * step
        try:
            tokens = _count_tokens(fake, replace(medium, size=size)) if size else 0
        except Exception:  # it takes only its own size
            return medium
        if not 0 < tokens < smaller.tokens:
            return medium
        smaller = replace(medium, size=size, tokens=tokens)
    return smaller


def _count_tokens(fake: PreTrainedModel, medium: Medium) -> int:
    """Return the positions that one image or sound takes in the text. This raises if the model refuses it."""
    inputs = medium.inputs(fake, 1, 1, torch.Generator().manual_seed(0))
    method = f"get_{medium.kind}_features"
    encode = next((getattr(part, method) for part in (fake.base_model, fake) if hasattr(part, method)), None)
    if encode is None or placeholder_token(fake, medium.kind) is None:
        return 0
    features = encode(**inputs)
    features = getattr(features, "pooler_output", features)
    return sum(x.numel() // x.shape[-1] for x in tree_leaves(features))
