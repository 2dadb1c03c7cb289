"""Settles how many images or sounds a plan budgets, how large they are, and the `seq` that holds them."""

import math
import warnings
from dataclasses import replace
from typing import Any

from fxshard.core.errors import FxshardError, FxshardWarning
from fxshard.core.request import Request, Workload
from fxshard.frontend.load.source import Source
from fxshard.frontend.load.tasks import IMAGE_TEXT
from fxshard.frontend.media.medium import Medium, NoForm, find_medium, kind_of

_FIELDS = {"image": ("images", "image_size"), "audio": ("sounds", "sound_frames")}  # a count and a size
_LEAST_TEXT = 128  # the positions that a default `seq` leaves beside the images


def with_media(source: Source, request: Request, has_example: bool, limit: int | None) -> Request:
    """Return a request with its images or its sound filled in. `limit` is the longest `seq` there can be.

    What the user has left open gives way to a `seq` that is given: the images become smaller, and then none.
    """
    workload, kind = request.workload, kind_of(source)
    is_asked = bool(workload.images or workload.image_size)
    if is_asked and kind != "image":
        raise FxshardError(
            f"{source.name} takes no images for the task {source.task}. "
            f"Leave images and image_size out, or choose a model for the task {IMAGE_TEXT}."
        )
    if is_asked and has_example:
        raise FxshardError("example_inputs settles the images. Leave images and image_size out.")
    if kind is None or has_example or workload.images == 0:
        return request
    left_open = tuple(name for name in _FIELDS[kind] if getattr(workload, name) is None)
    request = replace(request, assumed=request.assumed + left_open)
    per_row, can_grow = workload.images or 1, "seq" in request.assumed
    longest = limit if can_grow else workload.seq
    try:
        medium = find_medium(source, workload.image_size, per_row, longest)
    except NoForm as error:
        if is_asked:
            raise
        return text_alone(source, request, str(error))
    if longest and medium.least_seq(per_row) > longest:
        if not is_asked:
            return text_alone(source, request, None)
        raise FxshardError(
            f"With images={per_row} of {medium.tokens:,} tokens each, a row has at least "
            f"{medium.least_seq(per_row):,}, but "
            + (
                f"{source.name} takes at most {longest:,}. Lower"
                if can_grow
                else f"seq is {longest:,}. Raise seq, or lower"
            )
            + " images or image_size."
        )
    if workload.image_size not in (None, medium.size):
        warnings.warn(
            f"{source.name} takes only images of {medium.size} pixels, so those are budgeted. "
            "If its processor cuts a larger image into tiles, count each tile in images.",
            FxshardWarning,
            stacklevel=2,
        )
    seq = _grown(workload.seq, per_row * medium.tokens, limit) if can_grow else workload.seq
    return replace(request, workload=_with_medium(replace(workload, seq=seq), medium, per_row))


def has_default_media(request: Request) -> bool:
    """Return whether a request budgets images or sound that the user has not asked for."""
    workload = request.workload
    return bool(workload.sounds or (workload.images and set(_FIELDS["image"]) <= set(request.assumed)))


def text_alone(source: Source, request: Request, reason: str | None) -> Request:
    """Return a request without images or sound, and warn of a `reason` that the user can't know."""
    if reason:
        warnings.warn(f"The plan budgets text alone. {reason}", FxshardWarning, stacklevel=2)
    count, size = _FIELDS[kind_of(source) or "image"]
    fields: dict[str, Any] = {count: 0, size: None}
    return replace(request, workload=replace(request.workload, **fields))


def budgeted_medium(source: Source, workload: Workload) -> Medium | None:
    """Return the image or the sound that a settled workload has in each row, if it has any."""
    if not workload.media_per_row:
        return None
    return find_medium(source, workload.media_size, workload.media_per_row, workload.seq)


def _grown(seq: int, tokens: int, limit: int | None) -> int:
    """Return the least multiple of the default `seq` that holds so many tokens of images, and some text."""
    grown = math.ceil((tokens + _LEAST_TEXT) / seq) * seq if tokens else seq
    return min(grown, limit or grown)


def _with_medium(workload: Workload, medium: Medium, per_row: int) -> Workload:
    if medium.kind == "image":
        return replace(workload, images=per_row, image_size=workload.image_size or medium.size)
    return replace(workload, sounds=per_row, sound_frames=medium.size)
