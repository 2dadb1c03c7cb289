"""Keeps planning traces on disk. An entry is a checksum and JSON; one that fails to load is made again."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from fxshard.core.errors import FxshardError
from fxshard.core.graph import Trace
from fxshard.core.textfile import write_text
from fxshard.frontend.trace.dispatch_mode import PACKAGE_FOLDER
from fxshard.frontend.trace.run_model import Call
from fxshard.frontend.trace.serialize import NotStorable, from_data, to_data
from fxshard.frontend.trace.tracer import trace

FORMAT = 1
MOST_ENTRIES = 200
_KNOWN_CODE = ("torch", "transformers", "kernels", "builtins", "collections")
_NOT_TRACED = ("_name_or_path", "name_or_path", "generation_config", "_load_state_dict_pre_hooks")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fxshard"
    return Path(os.environ.get("FXSHARD_CACHE") or default).expanduser()


def cached_trace(meta_model: nn.Module, call: Call) -> Trace:
    try:
        path = cache_folder() / f"trace-{FORMAT}-{_key(meta_model, call)}.json"
    except NotStorable:
        return trace(meta_model, call).trace
    with suppress(Exception):  # whatever is wrong with an entry, tracing again mends it
        digest, _, text = path.read_text(encoding="utf-8").partition("\n")
        if digest == _digest(text.encode()):
            return from_data(json.loads(text))
    made = trace(meta_model, call).trace
    with suppress(NotStorable, FxshardError, OSError):
        text = json.dumps(to_data(made), separators=(",", ":"))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, f"{_digest(text.encode())}\n{text}", "trace")
        for old in sorted(path.parent.glob("trace-*.json"), key=os.path.getmtime)[:-MOST_ENTRIES]:
            old.unlink()
    return made


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _key(meta_model: nn.Module, call: Call) -> str:
    """Of the code's versions and the whole state of the model and the call."""
    own = [p for name in ("core", "frontend") for p in sorted((PACKAGE_FOLDER / name).rglob("*.py"))]
    versions = [torch.__version__, transformers.__version__, _digest(b"".join(p.read_bytes() for p in own))]
    how = repr(
        (call.template, call.entry, call.grad, call.autocast, call.loss_only, torch.get_default_dtype())
    )
    state = _state([meta_model, [leaf.value for leaf in call.leaves]], {})
    return _digest(repr([versions, how, state]).encode())[:32]


def _state(item: Any, seen: dict[int, Any]) -> Any:
    """Raises NotStorable at code from outside torch and transformers, whose changes can't be seen."""
    if isinstance(item, bool | int | float | str | None | torch.dtype | torch.device):
        return item
    if isinstance(item, list | tuple):
        return [_state(each, seen) for each in item]
    if isinstance(item, dict):
        return [(key, _state(each, seen)) for key, each in item.items() if key not in _NOT_TRACED]
    if isinstance(item, set | frozenset):
        return sorted(map(repr, item))
    if id(item) in seen:
        return seen[id(item)][0]
    seen[id(item)] = len(seen), item
    if isinstance(item, torch.Tensor):
        data = b"" if item.is_meta else item.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return tuple(item.shape), item.dtype, item.requires_grad, _digest(data)
    if isinstance(item, type) or hasattr(item, "__qualname__"):
        return _code(item) if isinstance(item, type) else _function(item)
    if not hasattr(item, "__dict__"):
        raise NotStorable
    return _code(type(item)), _state(vars(item), seen)


def _function(function: Any) -> str:
    module = getattr(function, "__module__", None) or ""
    if module.partition(".")[0] not in _KNOWN_CODE:
        raise NotStorable
    return f"{module}.{function.__qualname__}"


def _code(cls: type) -> Any:
    forward = getattr(cls, "forward", None)  # which a library may have replaced
    return _function(cls), forward and _function(forward), _stamp(cls.__module__)


@cache
def _stamp(module: str) -> Any:
    file = getattr(sys.modules[module], "__file__", None)
    return file and (os.stat(file).st_mtime_ns, os.stat(file).st_size)
