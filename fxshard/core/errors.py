"""What fxshard raises and warns."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxshard.core.plan import Plan


class FxshardError(Exception):
    """Any error that a user can cause."""


class DoesNotFit(FxshardError):
    """No layout fits. `plan` is the closest one, with the advice on what would fit."""

    def __init__(self, message: str, plan: "Plan") -> None:
        super().__init__(message)
        self.plan = plan


class Untraceable(FxshardError):
    """The model does something that no graph can stand for."""


class FxshardWarning(UserWarning):
    """The split model runs, but not quite as it was asked to."""
