"""Finds the experts' balancing loss, the one thing that microbatches estimate and do not compute exactly.

It is a product of two statistics of the routers' scores over the batch: the share of the tokens that each
expert gets, and its mean probability (Fedus et al. 2021, "Switch Transformers", equation 4).
"""

from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.graph import BATCH, ancestors, info, op_name, operands, shape
from fxshard.core.sizes import symbols

_MATRIX_PRODUCTS = {"linear", "matmul", "addmm", "baddbmm", "einsum"}


def balancing_nodes(graph: Graph) -> set[Node]:
    """Return the nodes from the routers' scores to such a product, and those that follow from it alone."""
    scores = _router_scores(graph)
    if not scores:
        return set()
    derived: set[Node] = set()  # from the scores and the inputs, with no other activation or weight
    products: set[Node] = set()
    later: set[Node] = set()
    for node in graph.nodes:
        sources = (
            [x for x in operands(node) if not info(x).parameter_free] if node.op == "call_function" else []
        )
        if node in scores or not sources or not all(x in scores or x in derived for x in sources):
            continue
        derived.add(node)
        is_product = len(sources) == 2 and op_name(node.target) in ("mul", "dot", *_MATRIX_PRODUCTS)
        if is_product and not any(map(has_rows, sources)):
            products.add(node)
        if any(x in products or x in later for x in sources):
            later.add(node)
    return derived & ancestors(products) | later


def has_rows(node: Node) -> bool:
    return any(BATCH in symbols(size) for size in shape(node))


def _router_scores(graph: Graph) -> set[Node]:
    """Return the nodes from each router's matrix product to its choice of experts."""
    scores: set[Node] = set()
    pending = [operands(layer)[1] for layer in graph.find_nodes(op="call_function", target=ops.expert_linear)]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not info(node).parameter_free and node not in scores:
            scores.add(node)
            if op_name(node.target) not in _MATRIX_PRODUCTS:
                pending += operands(node)
    return scores
