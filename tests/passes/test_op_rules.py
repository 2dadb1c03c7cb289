import pytest

from fxshard.core.graph import op_name
from fxshard.frontend.load.meta_model import meta_copy
from fxshard.frontend.trace.tracer import describe_call, trace
from fxshard.passes.rules import RULES
from tests.op_cases import CASES, SHARES, Case, check_case


@pytest.mark.parametrize("shares", SHARES)
@pytest.mark.parametrize("name", CASES)
def test_outputs_gradients_and_collectives(name, shares):
    check_case(name, shares)


def test_every_rule_has_a_case():
    used = {RULES["expert_linear"]}  # which only the models with experts reach
    for function, shapes, _ in CASES.values():
        graph = trace(meta_copy(Case(function, shapes)), describe_call((1.5,), {})).trace.graph
        used |= {RULES.get(op_name(node.target)) for node in graph.nodes if node.op == "call_function"}
    assert used >= set(RULES.values())
