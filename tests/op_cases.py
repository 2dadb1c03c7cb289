"""Small functions of weights, one or two ops each, to be run with those weights sharded by hand."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import fxshard
from tests.models import assert_near, collectives, split

# Of 6 elements on 3 ranks.
SHARES = {
    "uneven": (((0, 3),), ((3, 5),), ((5, 6),)),
    "one empty": ((), ((0, 4),), ((4, 6),)),
    "overlapping": (((0, 3),), ((2, 5),), ((4, 6),)),
}
IDS = torch.tensor([[0, 2, 3], [5, 3, 1]])
INDEX = torch.tensor([2, 0, 2])

# Name: the function, its weights' shapes, and the collectives that it takes. A size of 6 is sharded.
CASES = {
    "pointwise": (lambda a, b, c: torch.where(a > 0, F.gelu(a) * b, c), [(4, 6), (6,), (4, 1)], "g"),
    "expand": (lambda a: a[:, None].expand(6, 3, 4) * 2, [(6, 4)], "g"),
    "permute": (lambda a: a.permute(2, 0, 1), [(2, 6, 4)], "g"),
    "reshape": (lambda a: a.reshape(2, 24).reshape(12, 2, 2), [(2, 6, 4)], "g"),
    "softmax": (lambda a: a.softmax(1).cumsum(1).flip(1), [(6, 4)], "g"),
    "softmax on the cut": (lambda a: a.softmax(0), [(6, 4)], "g"),
    "topk": (lambda a: a.topk(2, 1).values, [(6, 4)], "g"),
    "slice": (lambda a: a[1:5], [(6, 4)], "g"),
    "strided slice": (lambda a: a[1::2] * a[::2], [(6, 4)], None),
    "cat": (lambda a, b, c: torch.cat([a, c, b]), [(6, 4), (6, 4), (2, 4)], "g"),
    "select": (lambda a: a[:, 2] * 2, [(6, 4)], "g"),
    "select on the cut": (lambda a: a[2] * 2, [(6, 4)], "g"),
    "tril": (lambda a: a.tril(), [(6, 4, 4)], "g"),
    "pad": (lambda a: F.pad(a, (1, 2)), [(6, 4)], "g"),
    "unfold": (lambda a: a.unfold(1, 2, 1) * 2, [(6, 4)], "g"),
    "layer_norm": (lambda a, w, b: F.layer_norm(a, (4,), w, b), [(6, 4), (4,), (4,)], "g"),
    "group_norm": (lambda a, w: F.group_norm(a, 2, w), [(6, 4, 3), (4,)], "g"),
    "batch_norm": (
        lambda a, m, w: F.batch_norm(a, m.detach(), m.detach().exp(), w),
        [(2, 6, 3), (6,), (6,)],
        "g",
    ),
    "pooling": (lambda a: F.max_pool2d(a, 2), [(2, 6, 4, 4)], "g"),
    "sum": (lambda a: a.sum(0), [(6, 4)], "r"),
    "mean": (lambda a: a * a.pow(2).mean(0, keepdim=True).rsqrt(), [(6, 4)], "rg"),
    "amax": (lambda a: a.amax(1) + a.var(1), [(6, 4)], "g"),
    "gather": (lambda a: a.gather(1, INDEX.expand(6, 3)), [(6, 4)], "g"),
    "index": (lambda a: a[:, INDEX] + a.index_select(1, INDEX), [(6, 4)], "g"),
    "one_hot": (lambda a: F.one_hot(a.argmax(1), 4) * a, [(6, 4)], "g"),
    "complex": (lambda a: torch.view_as_real(torch.view_as_complex(a) * 2j), [(6, 4, 2)], "g"),
    "embedding rows": (lambda w: F.embedding(IDS, w, padding_idx=3), [(6, 4)], "r"),
    "embedding columns": (lambda w: F.embedding(IDS, w), [(7, 6)], "g"),
    "linear pair": (
        lambda x, u, b, d, c: F.linear(F.linear(x, u, b).tanh(), d, c),
        [(3, 4), (6, 4), (6,), (5, 6), (5,)],
        "r",
    ),
    "sums that meet": (lambda x, a, b, r: r + x @ a * 2 + x @ b, [(3, 6), (6, 4), (6, 4), (3, 4)], None),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w, beta=0.5), [(4,), (3, 6), (6, 4)], "r"),
    "baddbmm": (lambda b, x, w: torch.baddbmm(b, x, w), [(6, 1, 4), (6, 3, 2), (6, 2, 4)], "g"),
    "einsum": (lambda a, b: torch.einsum("...ij,jk->...ik", a, b), [(2, 3, 6), (6, 4)], "r"),
    "convolution pair": (
        lambda x, a, b: F.conv1d(F.conv1d(x, a).tanh(), b),
        [(2, 3, 7), (6, 3, 2), (4, 6, 2)],
        "r",
    ),
    "depthwise": (lambda x, w, b: F.conv1d(x, w, b, groups=6), [(2, 6, 7), (6, 1, 2), (6,)], "g"),
    "grouped convolution by sample": (lambda x, w: F.conv1d(x, w, groups=2), [(6, 4, 7), (4, 2, 2)], "g"),
    "transposed convolution by sample": (
        lambda x, w: F.conv_transpose1d(x, w, groups=2),
        [(6, 4, 7), (4, 2, 2)],
        "g",
    ),
    "attention": (
        lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m),
        [(2, 6, 3, 4), (2, 6, 3, 4), (1, 6, 3, 3)],
        "g",
    ),
    "grouped attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        [(1, 6, 3, 4), (1, 2, 3, 4)],
        "g",
    ),
    "grouped attention with only its mask sharded": (
        lambda q, k, m: F.scaled_dot_product_attention(q.reshape(1, 6, 3, 4), k, k, m, enable_gqa=True),
        [(72,), (1, 2, 3, 4), (1, 6, 3, 3)],
        "g",
    ),
    "cross_entropy": (lambda a: F.cross_entropy(a, torch.tensor([0, 5, -100, 3])), [(4, 6)], "g"),
    "no rule": (lambda a: torch.linalg.matrix_exp(a[:4] / 4), [(6, 4)], "g"),
}


class Case(nn.Module):
    def __init__(self, function, shapes):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.weights = function, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, scale):
        return self.function(*self.weights) * scale


def shard_by_hand(model, shares):
    example = (torch.ones(()),)
    plan = fxshard.plan(model, gpus=3, tp=3, batch=1, example_inputs=example)
    weights = {
        name: replace(p, dim=p.shape.index(6), ranges=shares)
        if 6 in p.shape
        else replace(p, dim=None, ranges=())
        for name, p in plan.weights.items()
    }
    return split(model, replace(plan, weights=weights), example_inputs=example)


def check_case(name, shares):
    function, shapes, expected = CASES[name]
    model = Case(function, shapes)
    sharded = shard_by_hand(model, SHARES[shares])
    got, want = sharded(torch.tensor(1.5)), model(torch.tensor(1.5))
    assert_near(got, want)
    seed = torch.randn(want.shape)
    for output in (got, want):
        output.backward(seed)
    for key, grad in sharded.full_gradients().items():
        wanted = model.get_parameter(key).grad
        assert_near(grad, torch.zeros_like(grad) if wanted is None else wanted)
    if expected and shares != "overlapping":
        assert "".join(each[4] for each in collectives(next(iter(sharded.graphs.values())))) == expected
