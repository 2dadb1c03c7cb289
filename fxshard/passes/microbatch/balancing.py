"""The experts' balancing loss, which is the one thing that microbatches estimate and do not compute exactly.

It is a product of two statistics of the routers' scores over the batch: the fraction of the tokens that each
expert gets, and its mean probability (Fedus et al. 2021, "Switch Transformers", equation 4).
"""

from torch.fx import Graph, Node

from fxshard.core import ops
from fxshard.core.graph import info, op_name, operands
from fxshard.passes.dataflow import dependency_graph, needed_for
from fxshard.passes.microbatch.builder import Merge, MicrobatchBuilder, Rewritten, has_rows

_MATRIX_PRODUCTS = {"linear", "matmul", "addmm", "baddbmm", "einsum"}
_PRODUCTS = {"mul", "dot", *_MATRIX_PRODUCTS}


def estimate(builder: MicrobatchBuilder, node: Node) -> Rewritten | None:
    """Compute a step of the balancing loss as if the microbatch were the batch."""
    if any(builder.state_of(x) is Merge.SUM for x in operands(node)):
        return None
    inputs = [builder.as_if_whole(x) for x in operands(node)]
    return Rewritten(builder.copy_as_if_whole(node, inputs), Merge.ESTIMATE)


def balancing_nodes(graph: Graph) -> set[Node]:
    """Return the nodes from the routers' scores to such a product, and those that follow from it alone."""
    scores = _router_scores(graph)
    if not scores:
        return set()
    derived: set[Node] = set()  # from the scores and the inputs, with no other activation or weight
    products: set[Node] = set()
    after_products: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or node in scores:
            continue
        sources = [x for x in operands(node) if not info(x).parameter_free]
        if not sources or not all(x in scores or x in derived for x in sources):
            continue
        derived.add(node)
        if len(sources) == 2 and op_name(node.target) in _PRODUCTS and not any(map(has_rows, sources)):
            products.add(node)
        if any(x in products or x in after_products for x in sources):
            after_products.add(node)
    return (derived & needed_for(dependency_graph(graph.nodes), products)) | after_products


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
