"""Tells the model's own code from torch's and fxshard's."""

import importlib.resources
import os
import traceback
from pathlib import Path

import torch

PACKAGE_FOLDER = Path(str(importlib.resources.files("fxshard")))
_LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, PACKAGE_FOLDER))


def is_model_code(filename: str) -> bool:
    return not filename.startswith(_LIBRARY_FOLDERS)


def model_line(stack: traceback.StackSummary) -> str:
    """Return the file, number and text of the innermost line of the model's code."""
    frames = [frame for frame in stack if is_model_code(frame.filename)] or stack
    innermost = frames[-1]
    return f"{Path(innermost.filename).name}:{innermost.lineno} (`{innermost.line}`)"
