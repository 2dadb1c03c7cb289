"""How each weight of a layout is kept."""

from fxshard.core.keeping import Keeping
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.frontend.workload import TracedWorkload


def keepings(traced: TracedWorkload, config: ParallelConfig) -> dict[str, Keeping]:
    """Return each weight's keeping. The replicas take turns at the larger of uneven pieces."""
    kept, on_host = {}, config.request.offload == "full"
    for row, (name, weight) in enumerate(traced.weights.items()):
        is_divided = bool(weight.shape) and (
            config.zero == 3 or (config.zero == 2 and name in traced.trainable)
        )
        kept[name] = Keeping(
            divided=is_divided,
            on_host=on_host,
            resident=not (on_host or (is_divided and config.zero == 3)),
            encoding=traced.encodings.get(name),
            first_replica=row % config.dp if is_divided else 0,
        )
    return kept
