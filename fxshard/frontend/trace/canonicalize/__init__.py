"""Rewrites ATen's many spellings into the few that the passes have rules for.

Importing this folder's other modules enters their rewrites in the table.
"""

from fxshard.frontend.trace.canonicalize import copies, features, layers, views, windows
from fxshard.frontend.trace.canonicalize.table import REWRITES

__all__ = ["REWRITES", "copies", "features", "layers", "views", "windows"]
