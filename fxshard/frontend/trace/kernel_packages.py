"""Finds the packages of GPU kernels that a model would call in a real run, and that a trace passes over.

A modelling file chooses them by its tensors' device, and traced tensors claim to be on the CPU.
"""

import importlib.util
import inspect
import re
import sys

from torch import nn

from fxshard.frontend.hf_private import had_hub_kernels

_HUB = "kernels"  # the package that downloads them
_PACKAGES = ("causal_conv1d", "fla", "mamba_ssm", _HUB)


def installed_packages() -> list[str]:
    return [name for name in _PACKAGES if name in sys.modules or importlib.util.find_spec(name)]


def unused_kernels(model: nn.Module) -> list[tuple[str, str]]:
    """Return a finding if the model's code can call an installed package's kernels, or has the hub's."""
    installed = installed_packages()
    files = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    sources = [_source_of(file) for file in files if installed and not file.startswith("torch.")]
    used = [package for package in installed if any(_names(source, package) for source in sources)]
    names = [package for package in used if package != _HUB]
    if _HUB in used or had_hub_kernels(model):
        names.append("the Hugging Face hub")
    if not names:
        return []
    message = (
        f"The unsplit model can use the kernels of {' and '.join(names)} on a GPU. The split model runs the "
        "reference code in plain torch instead, which is slower and needs more memory."
    )
    return [("reference-kernels", message)]


def _source_of(python_module: str) -> str:
    try:
        return inspect.getsource(sys.modules[python_module])
    except (KeyError, OSError, TypeError):  # it is built in, or was typed at a prompt
        return ""


def _names(source: str, package: str) -> bool:
    """Return whether code imports a package, or passes its name as a string, as transformers' does."""
    if package == _HUB:  # Most files use it only if asked to. A few fetch a kernel of their own accord.
        return bool(re.search(r"(?<!def )\bget_kernel\(", source))
    return bool(re.search(rf"""(?m)^\s*(from|import)\s+{package}\b|["']{package}["']""", source))
