"""Rewrites ATen's many spellings into the few that the passes have rules for.

Importing `views`, `copies`, `features` and `layers` enters their rewrites in the table.
"""

from fxshard.frontend.trace.canonicalize import copies, features, layers, views
from fxshard.frontend.trace.canonicalize.table import REWRITES

__all__ = ["REWRITES", "copies", "features", "layers", "views"]
