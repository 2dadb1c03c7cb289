"""Split a model across any number of GPUs by rewriting its torch.fx graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxshard.core.errors import DoesNotFit, FxshardError, FxshardWarning
from fxshard.core.plan import Plan
from fxshard.core.sweep import Sweep
from fxshard.visualize.display import ReportRenderer, SweepReportRenderer

if TYPE_CHECKING:
    from fxshard.api import compile, plan, sweep
    from fxshard.passes.op_table import register_rule
    from fxshard.runtime.model import ShardedModel
    from fxshard.trainer import trainer_class

__version__ = "0.1.0"
__all__ = [
    "DoesNotFit",
    "FxshardError",
    "FxshardWarning",
    "Plan",
    "ShardedModel",
    "Sweep",
    "compile",
    "plan",
    "register_rule",
    "sweep",
    "trainer_class",
]

# A plan knows nothing of its report. Here, where every import of fxshard passes, the two are joined.
Plan.renderer = ReportRenderer()
Sweep.renderer = SweepReportRenderer()

# These need torch, which `fxshard --help` must not wait for.
_LAZY = {
    "plan": "fxshard.api",
    "compile": "fxshard.api",
    "sweep": "fxshard.api",
    "register_rule": "fxshard.passes.op_table",
    "ShardedModel": "fxshard.runtime.model",
    "trainer_class": "fxshard.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fxshard' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
