"""The fused kernel that `make_optimizer` chooses is as safe as the one that torch would."""

import pytest
import torch

from tests.small_modules import Small, compiled, rows


def test_a_backward_pass_after_the_step_is_refused():
    sharded = compiled(Small(), tp=2)
    optimizer = sharded.make_optimizer(torch.optim.AdamW)
    sharded(rows()).sum().backward()
    late = sharded(rows()).sum()
    optimizer.step()
    assert optimizer.param_groups[0]["fused"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        late.backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transposed_gradient_updates_the_right_elements(dtype):
    """Adam's first step moves each element against the sign of its gradient."""
    sharded = compiled(Small(), gpus=1, dtype=dtype)
    optimizer, weight = sharded.make_optimizer(torch.optim.Adam, lr=1), next(sharded.parameters())
    before, weight.grad = weight.detach().clone(), torch.randn(weight.shape[::-1], dtype=weight.dtype).T
    optimizer.step()
    assert torch.equal((before - weight).sign(), weight.grad.sign())
