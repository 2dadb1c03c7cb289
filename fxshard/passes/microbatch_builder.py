"""The sharding of a batch's rows, which is defined with the other shardings."""

from fxshard.core.sharding import BatchShard

__all__ = ["BatchShard"]
