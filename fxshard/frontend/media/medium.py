"""Finds how a model takes an image or a sound beside its text, by trying the forms that it may take."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fxshard.core.errors import FxshardError, first_line
from fxshard.frontend.host import cpu_as_default
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import AUDIO_TEXT, IMAGE_TEXT, transformers_model
from fxshard.frontend.media import prompts
from fxshard.frontend.media.dry_run import DryRun
from fxshard.frontend.media.form import Amount, Form
from fxshard.frontend.media.images import ImageForms
from fxshard.frontend.media.processors import processor_form
from fxshard.frontend.media.sounds import SoundForms
from fxshard.frontend.signatures import AUDIO_INPUTS, IMAGE_INPUTS, forward_parameters, input_dtype

_KINDS = {IMAGE_TEXT: ("image", IMAGE_INPUTS), AUDIO_TEXT: ("audio", AUDIO_INPUTS)}
_MOST_TRIED = 2  # of a row's images. Some models treat a single one differently.


@dataclass(frozen=True)
class Medium:
    """An image or a sound of one size, in a form that a model takes."""

    kind: str  # image or audio, as in transformers' names
    form: Form
    size: int  # as in `Amount`
    tokens: int  # the positions that it takes in the text; 0 where the text attends to it from outside
    dtype: torch.dtype

    def least_seq(self, per_row: int) -> int:
        return prompts.least_seq(self.tokens, per_row)

    def inputs(self, rows: int, per_row: int, rng: torch.Generator) -> dict[str, Tensor]:
        """Return the arguments that hold and describe `per_row` of these for each row."""
        made = self.form(Amount(rows, per_row, self.size), rng)
        return {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in made.items()}


class NoForm(FxshardError):
    """A model takes none of the images or sounds that were tried."""


def kind_of(source: Source) -> str | None:
    """Return what a model takes beside text for its task: image, audio, or None."""
    model, (kind, names) = transformers_model(source.meta_model), _KINDS.get(source.task or "", (None, ()))
    return kind if model is not None and forward_parameters(model).keys() & names else None


@cpu_as_default()
def find_medium(source: Source, size: int | None, per_row: int, seq: int | None) -> Medium:
    """Return the image or the sound of a size that a model takes, or of its own size if it takes no other.

    Without a `size` it has the default one, or a smaller one if `seq` does not hold `per_row` of those.
    The result may still be too large for `seq`.
    """
    model, kind = transformers_model(source.meta_model), kind_of(source)
    assert model is not None and kind is not None
    if model not in _trials or _trials[model].kind != kind:
        _trials[model] = _Trials(model, kind, source.processor)
    trials, room = _trials[model], prompts.most_tokens(seq, per_row) if seq else None
    first = None
    for medium in trials.media(size, min(per_row, _MOST_TRIED), room):
        if room is None or medium.tokens <= max(room, 0):
            return medium
        first = first or medium
    if first is None:
        raise NoForm(
            f"Can't infer the {kind} inputs of {source.name}, with {per_row} in a row: {trials.first_error} "
            "Pass example_inputs= in Python."
        )
    return first


class _Trials:
    """Tries forms and sizes on one model, each at most once."""

    def __init__(self, model: PreTrainedModel, kind: str, processor: Mapping[str, object] | None) -> None:
        self.kind, self.first_error = kind, ""
        self._dry_run, self._dtype = DryRun(model, kind), input_dtype(model)
        self._forms = ImageForms(model) if kind == "image" else SoundForms(model)
        self._from_config = list(self._forms.candidates())
        self._saved = processor_form(self._dry_run.model, kind, processor) if processor else None
        self._tried: dict[tuple[Form, int, int], Medium | None] = {}

    @cached_property
    def _default(self) -> Form | None:
        return processor_form(self._dry_run.model, self.kind, {})

    def media(self, size: int | None, per_row: int, room: int | None) -> Iterator[Medium]:
        """Yield what the model's saved processor makes, and then what its config says.

        The type's default processor knows nothing of this model's sizes, so it is the last resort.
        """
        if self._saved and (medium := self._first([self._saved], size, per_row, room)):
            yield medium
        medium = self._first(self._from_config, size, per_row, room)
        if medium is None and self._default:
            medium = self._first([self._default], size, per_row, room)
        if medium:
            yield medium

    def _first(
        self, forms: Iterable[Form], size: int | None, per_row: int, room: int | None
    ) -> Medium | None:
        """Return the first form that the model takes. Without a `size`, it is fitted to `room` tokens."""
        default = self._forms.default_size
        wanted = size or (min(default, self._forms.size_for(room)) if room and room > 0 else default)
        tried = (self._try(form, each, per_row) for each in (wanted, default) for form in forms)
        medium = next(filter(None, tried), None)
        return self._shrunk(medium, per_row, room) if medium and room and not size else medium

    def _shrunk(self, medium: Medium, per_row: int, room: int) -> Medium:
        """Return a medium of at most `room` tokens, or else the smallest that the model takes."""
        smaller, step = medium, self._forms.step
        while 0 < room < smaller.tokens:
            share = room / smaller.tokens
            steps = int(smaller.size * (math.sqrt(share) if self.kind == "image" else share)) // step
            # The model may merge more patches than its config tells, and then needs a rounder size.
            sizes = (max(steps // multiple, 1) * multiple * step for multiple in (1, 2, 4))
            tried = next(filter(None, (self._try(medium.form, size, per_row) for size in sizes)), None)
            if tried is None or tried.tokens >= smaller.tokens:
                break
            smaller = tried
        return smaller

    def _try(self, form: Form, size: int, per_row: int) -> Medium | None:
        """Return the medium of a form and a size, or None if the model refuses it."""
        key = form, size, per_row
        if key not in self._tried:
            uncounted = Medium(self.kind, form, size, 0, self._dtype)
            try:
                inputs = uncounted.inputs(1, per_row, torch.Generator().manual_seed(0))
                self._tried[key] = replace(uncounted, tokens=self._dry_run.tokens(inputs, per_row))
            except Exception as error:  # the model's code may fail in any way
                self._tried[key], self.first_error = None, self.first_error or first_line(error)
        return self._tried[key]


_trials: WeakKeyDictionary[nn.Module, _Trials] = WeakKeyDictionary()  # by meta model
