"""Reads the settings of the processor that is saved beside a model."""

from contextlib import suppress

from fxshard.core.errors import FxshardError
from fxshard.core.textfile import read_json
from fxshard.frontend.load.config import Json
from fxshard.frontend.load.hub import Location, fetch
from fxshard.frontend.load.tasks import AUDIO_TEXT, IMAGE_TEXT

_PARTS = {IMAGE_TEXT: "image_processor", AUDIO_TEXT: "feature_extractor"}


def read_processor(location: Location, task: str) -> dict[str, Json] | None:
    """Return the settings for a task's images or sound. Older models keep them in a file of their own."""
    if task not in _PARTS:
        return None
    with suppress(FxshardError):  # the config serves too, so a damaged file need not stop anything
        path = fetch(location, "processor_config.json")
        if path and isinstance(settings := read_json(path).get(_PARTS[task]), dict):
            return settings
        if path := fetch(location, "preprocessor_config.json"):
            return read_json(path)
    return None
