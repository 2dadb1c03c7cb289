from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from fxshard.core.ops import class_statistics, cross_entropy_of

EDGES = [0, 7, 7, 30, 40]  # the second rank has no classes


def split_losses(logits, target):
    parts = [class_statistics(logits[:, a:b], target, a, 40, -100) for a, b in pairwise(EDGES)]
    return cross_entropy_of(torch.cat(parts), target, 0, -100, logits.dtype)


def with_gradient(losses, logits, target):
    logits = logits.clone().requires_grad_()
    found = losses(logits, target)
    return found, *torch.autograd.grad(found.sum(), logits)


@pytest.mark.parametrize("offset", [0, -100, 10_000])  # GPT-2's logits lie near -100
def test_a_split_cross_entropy_is_as_exact_far_from_zero(offset):
    torch.manual_seed(0)
    target = torch.randint(30, (64,))
    logits = torch.randn(64, 40) + 10 * F.one_hot(target, 40) + offset
    logits[:8, 30:] = -torch.inf
    target[-1] = -100
    exact = with_gradient(lambda x, y: F.cross_entropy(x, y, reduction="none"), logits.double(), target)
    for got, want in zip(with_gradient(split_losses, logits, target), exact):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=4e-7)
