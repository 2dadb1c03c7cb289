"""Tells the model's own code from torch's and fxshard's."""

import importlib.resources
import inspect
import os
import traceback
from pathlib import Path

import torch

PACKAGE_FOLDER = Path(str(importlib.resources.files("fxshard")))
_LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, PACKAGE_FOLDER))

Method = tuple[type, str]  # a module's class, and the name of one of its methods


def is_model_code(filename: str) -> bool:
    return not filename.startswith(_LIBRARY_FOLDERS)


def running_methods() -> set[Method]:
    """Return the modules' own methods that this thread is inside of, apart from `forward`."""
    methods = set()
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_code.co_name
        if name != "forward" and is_model_code(frame.f_code.co_filename):
            cls = type(frame.f_locals.get("self"))
            if issubclass(cls, torch.nn.Module) and inspect.isfunction(getattr(cls, name, None)):
                methods.add((cls, name))
    return methods


def model_line(stack: traceback.StackSummary) -> str:
    """Return the file, number and text of the innermost line of the model's code."""
    frames = [frame for frame in stack if is_model_code(frame.filename)] or stack
    innermost = frames[-1]
    return f"{Path(innermost.filename).name}:{innermost.lineno} (`{innermost.line}`)"
