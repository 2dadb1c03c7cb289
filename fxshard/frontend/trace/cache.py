"""Keeps planning traces on disk. An entry is a checksum and JSON; one that fails to load is made again."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
import transformers
from torch import nn

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.graph import Trace
from fxshard.core.textfile import write_text
from fxshard.frontend import hf_private
from fxshard.frontend.trace.call import Call
from fxshard.frontend.trace.kernel_packages import installed_packages
from fxshard.frontend.trace.serialize import NotStorable, from_data, to_data
from fxshard.frontend.trace.source_lines import PACKAGE_FOLDER
from fxshard.frontend.trace.tracer import trace

FORMAT = 2
MAX_ENTRIES = 200
_KNOWN_CODE = ("torch", "transformers", "kernels", "builtins", "collections")
_NOT_TRACED = (*hf_private.ORIGIN_ATTRIBUTES, "generation_config", torch_private.LOADING_HOOKS)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fxshard"
    return Path(os.environ.get("FXSHARD_CACHE") or default).expanduser()


def cached_trace(meta_model: nn.Module, call: Call) -> Trace:
    """Return a call's trace from the cache, or trace it and store it there if it can be stored.

    It is only for planning: its loops are folded.
    """
    call = replace(call, folds_loops=True)
    try:
        path = cache_folder() / f"trace-{FORMAT}-{_key(meta_model, call)}.json"
    except NotStorable:
        return trace(meta_model, call).trace
    with suppress(Exception):  # whatever is wrong with an entry, tracing again mends it
        digest, _, text = path.read_text(encoding="utf-8").partition("\n")
        if digest == _digest(text.encode()):
            return from_data(json.loads(text))
    new_trace = trace(meta_model, call).trace
    with suppress(NotStorable, FxshardError, OSError):
        text = json.dumps(to_data(new_trace), separators=(",", ":"))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, f"{_digest(text.encode())}\n{text}", "trace")
        for old in sorted(path.parent.glob("trace-*.json"), key=os.path.getmtime)[:-MAX_ENTRIES]:
            old.unlink()
    return new_trace


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _key(meta_model: nn.Module, call: Call) -> str:
    """Return a digest of the code's versions, and of the whole state of the model and the call."""
    files = [file for name in ("core", "frontend") for file in sorted((PACKAGE_FOLDER / name).rglob("*.py"))]
    tracer_version = _digest(b"".join(file.read_bytes() for file in files))
    versions = [torch.__version__, transformers.__version__, tracer_version, installed_packages()]
    settings = call.template, call.entry, call.grad, call.autocast, call.loss_only, torch.get_default_dtype()
    state = _describe([meta_model, [leaf.value for leaf in call.leaves]], {})
    return _digest(repr([versions, settings, state]).encode())[:32]


def _describe(item: object, seen: dict[int, tuple[int, object]]) -> object:
    """Return an object's state as plain values. `seen` numbers the objects that were met before.

    This raises NotStorable at code from outside torch and transformers, whose changes can't be seen.
    """
    if isinstance(item, bool | int | float | str | None | torch.dtype | torch.device):
        return item
    if isinstance(item, list | tuple):
        return [_describe(part, seen) for part in item]
    if isinstance(item, dict):
        return [(key, _describe(part, seen)) for key, part in item.items() if key not in _NOT_TRACED]
    if isinstance(item, set | frozenset):
        return sorted(map(repr, item))
    if id(item) in seen:
        return seen[id(item)][0]
    seen[id(item)] = len(seen), item
    if isinstance(item, torch.Tensor):
        data = (
            b"" if item.is_meta else item.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
        )
        return tuple(item.shape), item.dtype, item.requires_grad, _digest(data)
    if isinstance(item, type) or hasattr(item, "__qualname__"):
        return _describe_class(item) if isinstance(item, type) else _qualified_name(item)
    if not hasattr(item, "__dict__"):
        raise NotStorable
    return _describe_class(type(item)), _describe(vars(item), seen)


def _qualified_name(function: object) -> str:
    module = getattr(function, "__module__", None) or ""
    if module.partition(".")[0] not in _KNOWN_CODE:
        raise NotStorable
    return f"{module}.{getattr(function, '__qualname__', '')}"


def _describe_class(cls: type) -> object:
    forward = getattr(cls, "forward", None)  # which a library may have replaced
    return _qualified_name(cls), forward and _qualified_name(forward), _file_stamp(cls.__module__)


@cache
def _file_stamp(module: str) -> tuple[int, int] | None:
    """Return the time and the size of a Python module's file, which an edit changes."""
    file = getattr(sys.modules[module], "__file__", None)
    return (os.stat(file).st_mtime_ns, os.stat(file).st_size) if file else None
