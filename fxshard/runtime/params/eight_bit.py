"""Tells bitsandbytes' 8-bit optimizers which slices need settings of their own, before their first step.

Trainer asks for 32-bit state on embeddings by module and attribute. bitsandbytes then looks among its
parameters for `module.weight`, which for a split weight is none of them.

8-bit state is rounded by blocks of a slice. Two ranks that update the same element within different slices
would round it differently, and their copies would drift apart. Those slices get 32-bit state too.

Its CUDA kernels take a block of threads for so many elements, and can't be launched with none. So an empty
slice, which a rank may have of any divided weight, is given no gradient.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, combinations

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxshard.core.plan import Placement
from fxshard.core.ranges import common
from fxshard.runtime.engine import live_engines
from fxshard.runtime.params.master_weights import MasterWeights, Settings
from fxshard.runtime.params.ownership import weights_of
from fxshard.runtime.tree.proxy import Proxy
from fxshard.runtime.tree.whole_weight import WholeWeight


@functools.cache
def watch_overrides() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: _override_slices(optimizer))


def _override_slices(optimizer: Optimizer) -> None:
    if (library := sys.modules.get("bitsandbytes.optim.optimizer")) is None:
        return
    buckets = optimizer.buckets if isinstance(optimizer, MasterWeights) else []
    inner = buckets[0].inner if buckets else optimizer
    if not isinstance(inner, library.Optimizer8bit):
        return
    for weight in weights_of(optimizer):
        if not weight.numel():
            weight.grad = None
    if inner.initialized:
        return
    updated = {id(weight): weight for weight in weights_of(optimizer)}
    updated |= {id(weight): master for bucket in buckets for weight, master in bucket.pairs}
    manager = library.GlobalOptimManager.get_instance()
    for parameter, settings in _overrides(manager.module_weight_config_triple):
        if id(parameter) in updated:
            manager.override_config([updated[id(parameter)]], key_value_dict=dict(settings))


def _overrides(asked: Iterable[tuple[nn.Module, str, Settings]]) -> Iterator[tuple[Tensor, Settings]]:
    for module, attribute, settings in asked:
        if isinstance(module, Proxy) and isinstance(weight := getattr(module, attribute), WholeWeight):
            yield from ((parameter, settings) for parameter in weight.parameters())
    for engine in live_engines():
        if engine.backend.is_distributed:  # in one process each element has one owner
            for weight_slice in engine.store.slices.values():
                if _overlaps_in_part(engine.plan.weights[weight_slice.name]):
                    yield weight_slice.parameter, {"optim_bits": 32}


def _overlaps_in_part(placement: Placement) -> bool:
    shards = set(chain(placement.ranges, *placement.other_ranges))
    return any(common(first, second) for first, second in combinations(shards, 2))
