"""Which split model an optimizer trains."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from fxshard.runtime.engine import Engine, live_engines

_MADE_BY: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Engine]] = weakref.WeakKeyDictionary()


def note_maker(optimizer: Optimizer, engine: Engine) -> None:
    _MADE_BY[optimizer] = weakref.ref(engine)


def engine_of(optimizer: Optimizer) -> Engine | None:
    """Return the engine that made an optimizer, or else one that has some of its weights.

    A stage may have no weights to train. So an optimizer without any is taken to be the latest engine's.
    """
    if optimizer in _MADE_BY:
        return _MADE_BY[optimizer]()
    trained = set(map(id, weights_of(optimizer)))
    for engine in live_engines():
        if not trained or any(id(parameter) in trained for parameter in engine.store.parameters()):
            return engine
    return None


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that updates this rank's share under ZeRO, and otherwise the one that is given."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer
