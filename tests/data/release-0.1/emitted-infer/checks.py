"""The inputs that the graphs stand for."""

import math
import operator

import torch

from fxshard.core import collectives, ops

aten = torch.ops.aten

NAMES = ['input_ids', 'attention_mask']


def sizes_of(tensors, input_ids, attention_mask):
    outline_of = ops.outline_of(input_ids)
    ops.require_same(outline_of, "torch.int64 ['n', 'n']")
    outline_of_1 = ops.outline_of(attention_mask)
    ops.require_same(outline_of_1, "torch.int64 ['n', 'n']")
    sym_size_int = aten.sym_size.int(input_ids, 0)
    sym_size_int_1 = aten.sym_size.int(input_ids, 1)
    sym_size_int_2 = aten.sym_size.int(attention_mask, 0)
    ops.require_same(sym_size_int_2, sym_size_int)
    sym_size_int_3 = aten.sym_size.int(attention_mask, 1)
    mul = -1 * sym_size_int_3
    add = sym_size_int_1 + mul
    le = operator.le(add, 0)
    ops.require_same(le, True)
    le_1 = operator.le(sym_size_int_3, sym_size_int_1)
    ops.require_same(le_1, True)
    to_dtype = aten.to.dtype(attention_mask, torch.bool)
    sum = aten.sum.default(to_dtype)
    mul_1 = sym_size_int * sym_size_int_3
    eq_scalar = aten.eq.Scalar(sum, mul_1)
    is_nonzero = aten.is_nonzero.default(eq_scalar)
    ops.require_same(is_nonzero, False)
    is_nonzero_d1 = aten.is_nonzero.default(eq_scalar)
    ops.require_same(is_nonzero_d1, False)
    return [('batch', sym_size_int), ('size_1', sym_size_int_1), ('size_2', sym_size_int_3)]
