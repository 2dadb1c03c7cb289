"""Ops in compiled models whose weights are sharded by hand. test_op_table.py tests each rule by itself."""

import pytest

from tests.op_cases import CASES, SHARES, check_case


@pytest.mark.parametrize("shares", SHARES)
@pytest.mark.parametrize("name", CASES)
def test_outputs_gradients_and_collectives(name, shares):
    check_case(name, shares)
