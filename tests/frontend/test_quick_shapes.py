"""The shapes that are worked out without fake tensors are those of a real call, also at other sizes."""

import random

import torch

from fxshard.core.graph import aten
from fxshard.core.sizes import concrete
from fxshard.frontend.trace.quick_shapes import Operand, quick_result
from fxshard.frontend.trace.recorder import Recorder, symbolic

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)


def random_operand(rng, size):
    """Return a tensor of some of a size's dims, which may be permuted, sliced or expanded."""
    size = [rng.choice([dim, dim, dim, 1]) for dim in size[rng.choice([0, 0, 1, len(size)]) :]]
    order, stride, step = list(range(len(size))), [0] * len(size), 1
    if rng.random() < 0.4:
        rng.shuffle(order)
    for dim in reversed(order):
        stride[dim] = 0 if rng.random() < 0.1 else step
        step = step * size[dim] * rng.choice([1, 1, 1, 1, 2])
    return Operand(tuple(size), tuple(stride), rng.choice(DTYPES))


def random_call(rng, rows, length):
    size = rng.sample([rows, length, 4, 6], rng.randint(1, 4))
    x, y = random_operand(rng, size), random_operand(rng, rng.choice([size, size, size[::-1]]))
    shape = rng.choice([[-1, 2], [rows, -1], [rows * length, -1], [length, 2, -1], size[::-1], [-1, -1]])
    calls = [
        (aten.mul.Tensor, [x, y]),
        (aten.add.Tensor, [x, 1.5]),
        (aten.where.ScalarOther, [x, y, 0.0]),
        (aten.to.dtype, [x, torch.float32]),
        (aten.reshape.default, [x, shape]),
        (aten.unsqueeze.default, [x, rng.randint(-5, 5)]),
        (aten.linear.default, [x, Operand((5, 4), (4, 1), torch.float32)]),
    ]
    return rng.choice(calls)


def real(arg, sizes):
    if isinstance(arg, Operand):
        size, stride = (concrete(symbolic(dims), sizes) for dims in (arg.size, arg.stride))
        return torch.ones(2**15, dtype=arg.dtype).as_strided(size, stride)
    return list(concrete(symbolic(arg), sizes)) if isinstance(arg, list) else arg


def test_quick_results_are_those_of_real_calls():
    rng, recorder, answered = random.Random(0), Recorder("cpu"), set()
    rows, length = recorder.symbol(2), recorder.symbol(4)
    for _ in range(500):
        op, args = random_call(rng, rows, length)
        if (quick := quick_result(op, args, {})) is None:
            continue
        answered.add(op)
        for sizes in (recorder.sizes, dict(zip(recorder.sizes, (7, 3)))):
            real_args = [real(arg, sizes) for arg in args]
            want = op(*real_args)
            size, order = real(list(quick.size), sizes), quick.order or range(want.dim())
            assert (size, quick.dtype) == (list(want.shape), want.dtype), (op, args)
            assert want.permute(list(order)).is_contiguous(), (op, args)
            assert quick.is_view == (want.data_ptr() == real_args[0].data_ptr()), (op, args)
    assert len(answered) == 7
    assert not recorder.shapes.guards
