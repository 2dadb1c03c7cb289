"""What the passes know of gradients. One graph serves whichever weights are trained."""

from torch.fx import Node

from fxshard.core.graph import info, is_differentiable


def may_require_grad(node: Node) -> bool:
    """Return whether a node is a tensor that requires grad when all weights are trained."""
    result = info(node).value
    return result is not None and not info(node).parameter_free and is_differentiable(result.dtype)
