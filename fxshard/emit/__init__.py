"""Writes a split model out as Python that torchrun can run."""

from fxshard.emit.folder import emit

__all__ = ["emit"]
