"""Tells the model's own code from torch's and fxshard's."""

import ast
import functools
import importlib.resources
import inspect
import linecache
import os
import traceback
from pathlib import Path
from types import FrameType

import torch

PACKAGE_FOLDER = Path(str(importlib.resources.files("fxshard")))
_LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, PACKAGE_FOLDER))
_CHECK = "torch_compilable_check"  # transformers' assertion, whose message is made even where it holds

Method = tuple[type, str]  # a module's class, and the name of one of its methods


def is_model_code(filename: str) -> bool:
    return not filename.startswith(_LIBRARY_FOLDERS)


def running_methods() -> set[Method]:
    """Return the modules' own methods that the trace is inside of, apart from `forward`."""
    methods = set()
    for frame, _ in traceback.walk_stack(None):
        name, is_models = frame.f_code.co_name, is_model_code(frame.f_code.co_filename)
        if name == "run_model" and not is_models:
            break  # Reading the caller's locals would copy them, and so keep its old tensors alive.
        if name != "forward" and is_models:
            cls = type(frame.f_locals.get("self"))
            if issubclass(cls, torch.nn.Module) and inspect.isfunction(getattr(cls, name, None)):
                methods.add((cls, name))
    return methods


def is_in_message_of_check(frame: FrameType) -> bool:
    """Return whether a frame is making text that is read only if a check fails."""
    return frame.f_lineno in _lines_of_messages(frame.f_code.co_filename)


@functools.lru_cache(maxsize=64)
def _lines_of_messages(filename: str) -> frozenset[int]:
    """Return the lines of a file that hold a check's message and nothing else."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # the file has changed, or is a notebook's cell
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id=name), args=[condition, ast.JoinedStr() as text]) if (
                name == _CHECK
            ):
                own_lines = range((condition.end_lineno or 0) + 1, node.end_lineno or 0)
                lines.update(line for line in own_lines if text.lineno <= line <= (text.end_lineno or 0))
    return frozenset(lines)


def model_line(stack: traceback.StackSummary) -> str:
    """Return the file, number and text of the innermost line of the model's code."""
    frames = [frame for frame in stack if is_model_code(frame.filename)] or stack
    innermost = frames[-1]
    return f"{Path(innermost.filename).name}:{innermost.lineno} (`{innermost.line}`)"
