"""The errors and warnings that fxshard raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxshard.core.plan import Plan


class FxshardError(Exception):
    """Any error that a user can cause."""


class DoesNotFit(FxshardError):
    """No parallel configuration fits. `plan` is the closest one, with advice on what would fit."""

    def __init__(self, message: str, plan: "Plan") -> None:
        super().__init__(message)
        self.plan = plan


class Untraceable(FxshardError):
    """The model does something that no graph can stand for."""


class FxshardWarning(UserWarning):
    """The split model runs, but not quite as it was asked to."""


def first_line(error: BaseException) -> str:
    """Return another library's error as one sentence, to quote in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return text.rstrip(".") + "."
