"""Reads overrides.toml, which has what the general rules get wrong for single model types."""

import tomllib
from pathlib import Path
from typing import Any

_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def overrides_of(model_type: str) -> dict[str, Any]:
    """Return a type's table, on top of that of the type that it is like."""
    own = dict(_TABLES.get(model_type, {}))
    return merged(overrides_of(own.pop("like")), own) if "like" in own else own


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return settings with some changed, at any depth."""
    result = dict(settings)
    for name, value in changes.items():
        result[name] = merged(result.get(name) or {}, value) if isinstance(value, dict) else value
    return result
