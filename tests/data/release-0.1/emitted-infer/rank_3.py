"""Stage 1, member 1 of its tensor group. Written by fxshard."""

import math
import operator

import torch

from fxshard.core import collectives, ops

aten = torch.ops.aten

# What each argument after the tensors is.
INPUTS = ['received:0', 'received:1', 'size:size_1', 'device', 'input:1', 'size:all_rows', 'size:first_row', 'size:batch', 'group']
RECEIVED = 2
# It returns this many tensors for the next stage, and then its results.
SENT = 0
RESULTS = ['logits']


def forward(tensors, received_0, received_1, size_1, device_1, attention_mask, all_rows, first_row, batch, group):

    # model
    arange = aten.arange.default(size_1, device=device_1, pin_memory=False)
    add_tensor = aten.add.Tensor(arange, 0); del arange
    reshape = aten.reshape.default(add_tensor, [1, size_1]); del add_tensor

    # model.rotary_emb
    reshape_d1 = aten.reshape.default(reshape, [1, size_1, 1])
    to_dtype = aten.to.dtype(reshape_d1, torch.float32); del reshape_d1
    mul_tensor = aten.mul.Tensor(to_dtype, tensors['model.rotary_emb.inv_freq']); del to_dtype
    cat = aten.cat.default([mul_tensor, mul_tensor], 2); del mul_tensor
    cos = aten.cos.default(cat)
    mul_tensor_1 = aten.mul.Tensor(cos, 1.0); del cos

    # model.layers.0.self_attn
    reshape_d2 = aten.reshape.default(mul_tensor_1, [1, 1, size_1, 4]); del mul_tensor_1

    # model.rotary_emb
    sin = aten.sin.default(cat); del cat
    mul_tensor_2 = aten.mul.Tensor(sin, 1.0); del sin

    # model.layers.0.self_attn
    reshape_d3 = aten.reshape.default(mul_tensor_2, [1, 1, size_1, 4]); del mul_tensor_2

    # model
    reshape_d4 = aten.reshape.default(reshape, [1, 1, size_1]); del reshape
    reshape_d5 = aten.reshape.default(reshape_d4, [1, 1, size_1, 1])
    reshape_d6 = aten.reshape.default(reshape_d4, [1, 1, 1, size_1]); del reshape_d4
    le_tensor = aten.le.Tensor(reshape_d6, reshape_d5); del reshape_d5
    full = aten.full.default([], 1, dtype=torch.bool, device=device_1)
    __and___tensor = aten.__and__.Tensor(full, le_tensor); del full, le_tensor
    to_dtype_1 = aten.to.dtype(attention_mask, torch.bool)
    arange_d1 = aten.arange.default(all_rows, device=device_1, pin_memory=False)
    add = batch + first_row
    take = ops.take(arange_d1, 0, [1, all_rows, 1], [[first_row, add]]); del arange_d1
    reshape_d7 = aten.reshape.default(take, [batch, 1]); del take
    reshape_d8 = aten.reshape.default(reshape_d7, [batch, 1, 1]); del reshape_d7
    reshape_d9 = aten.reshape.default(reshape_d8, [batch, 1, 1, 1]); del reshape_d8
    index_tensor = aten.index.Tensor(to_dtype_1, [reshape_d9, reshape_d6]); del to_dtype_1, reshape_d9, reshape_d6
    __and___tensor_1 = aten.__and__.Tensor(__and___tensor, index_tensor); del __and___tensor, index_tensor

    # model.layers.0.self_attn
    full_d1 = aten.full.default([], 0, dtype=torch.float32, device=device_1)
    where_scalar_other = aten.where.ScalarOther(__and___tensor_1, full_d1, float('-inf')); del __and___tensor_1, full_d1

    # model.layers.0.mlp.down_proj
    once = collectives.once(tensors['model.layers.0.mlp.down_proj.bias'], 1, group)
    linear = aten.linear.default(received_1, tensors['model.layers.0.mlp.down_proj.weight'], once); del once
    all_reduce = collectives.all_reduce(linear, group); del linear

    # model.layers.0
    add_tensor_1 = aten.add.Tensor(received_0, all_reduce); del all_reduce

    # model.layers.1.input_layernorm
    pow_tensor_scalar = aten.pow.Tensor_Scalar(add_tensor_1, 2)
    mean_dim = aten.mean.dim(pow_tensor_scalar, [-1], True); del pow_tensor_scalar
    add_tensor_2 = aten.add.Tensor(mean_dim, 1e-06); del mean_dim
    rsqrt = aten.rsqrt.default(add_tensor_2); del add_tensor_2
    mul_tensor_3 = aten.mul.Tensor(add_tensor_1, rsqrt); del rsqrt
    mul_tensor_4 = aten.mul.Tensor(tensors['model.layers.1.input_layernorm.weight'], mul_tensor_3); del mul_tensor_3

    # model.layers.1.self_attn.q_proj
    linear_d1 = aten.linear.default(mul_tensor_4, tensors['model.layers.1.self_attn.q_proj.weight'], tensors['model.layers.1.self_attn.q_proj.bias'])

    # model.layers.1.self_attn
    reshape_d10 = aten.reshape.default(linear_d1, [batch, size_1, 1, 4]); del linear_d1
    permute = aten.permute.default(reshape_d10, [0, 2, 1, 3]); del reshape_d10

    # model.layers.1.self_attn.k_proj
    linear_d2 = aten.linear.default(mul_tensor_4, tensors['model.layers.1.self_attn.k_proj.weight'], tensors['model.layers.1.self_attn.k_proj.bias'])

    # model.layers.1.self_attn
    reshape_d11 = aten.reshape.default(linear_d2, [batch, size_1, 1, 4]); del linear_d2
    permute_d1 = aten.permute.default(reshape_d11, [0, 2, 1, 3]); del reshape_d11

    # model.layers.1.self_attn.v_proj
    linear_d3 = aten.linear.default(mul_tensor_4, tensors['model.layers.1.self_attn.v_proj.weight'], tensors['model.layers.1.self_attn.v_proj.bias']); del mul_tensor_4

    # model.layers.1.self_attn
    reshape_d12 = aten.reshape.default(linear_d3, [batch, size_1, 1, 4]); del linear_d3
    permute_d2 = aten.permute.default(reshape_d12, [0, 2, 1, 3]); del reshape_d12
    mul_tensor_5 = aten.mul.Tensor(permute, reshape_d2)
    slice_tensor = aten.slice.Tensor(permute, 3, 0, 2, 1)
    slice_tensor_1 = aten.slice.Tensor(permute, 3, 2, 4, 1); del permute
    neg = aten.neg.default(slice_tensor_1); del slice_tensor_1
    cat_d1 = aten.cat.default([neg, slice_tensor], 3); del neg, slice_tensor
    mul_tensor_6 = aten.mul.Tensor(cat_d1, reshape_d3); del cat_d1
    add_tensor_3 = aten.add.Tensor(mul_tensor_5, mul_tensor_6); del mul_tensor_5, mul_tensor_6
    mul_tensor_7 = aten.mul.Tensor(permute_d1, reshape_d2); del reshape_d2
    slice_tensor_2 = aten.slice.Tensor(permute_d1, 3, 0, 2, 1)
    slice_tensor_3 = aten.slice.Tensor(permute_d1, 3, 2, 4, 1); del permute_d1
    neg_d1 = aten.neg.default(slice_tensor_3); del slice_tensor_3
    cat_d2 = aten.cat.default([neg_d1, slice_tensor_2], 3); del neg_d1, slice_tensor_2
    mul_tensor_8 = aten.mul.Tensor(cat_d2, reshape_d3); del cat_d2, reshape_d3
    add_tensor_4 = aten.add.Tensor(mul_tensor_7, mul_tensor_8); del mul_tensor_7, mul_tensor_8
    cat_d3 = aten.cat.default([add_tensor_4], 2); del add_tensor_4
    cat_d4 = aten.cat.default([permute_d2], 2); del permute_d2
    grouped_attention = ops.grouped_attention(add_tensor_3, cat_d3, cat_d4, where_scalar_other, (1,), 0.0, False, 0.5); del add_tensor_3, cat_d3, cat_d4, where_scalar_other
    permute_d3 = aten.permute.default(grouped_attention, [0, 2, 1, 3]); del grouped_attention
    reshape_d13 = aten.reshape.default(permute_d3, [batch, size_1, 4]); del permute_d3

    # model.layers.1.self_attn.o_proj
    once_1 = collectives.once(tensors['model.layers.1.self_attn.o_proj.bias'], 1, group)
    linear_d4 = aten.linear.default(reshape_d13, tensors['model.layers.1.self_attn.o_proj.weight'], once_1); del reshape_d13, once_1
    all_reduce_1 = collectives.all_reduce(linear_d4, group); del linear_d4

    # model.layers.1
    add_tensor_5 = aten.add.Tensor(add_tensor_1, all_reduce_1); del add_tensor_1, all_reduce_1

    # model.layers.1.post_attention_layernorm
    pow_tensor_scalar_1 = aten.pow.Tensor_Scalar(add_tensor_5, 2)
    mean_dim_1 = aten.mean.dim(pow_tensor_scalar_1, [-1], True); del pow_tensor_scalar_1
    add_tensor_6 = aten.add.Tensor(mean_dim_1, 1e-06); del mean_dim_1
    rsqrt_d1 = aten.rsqrt.default(add_tensor_6); del add_tensor_6
    mul_tensor_9 = aten.mul.Tensor(add_tensor_5, rsqrt_d1); del rsqrt_d1
    mul_tensor_10 = aten.mul.Tensor(tensors['model.layers.1.post_attention_layernorm.weight'], mul_tensor_9); del mul_tensor_9

    # model.layers.1.mlp.gate_proj
    linear_d5 = aten.linear.default(mul_tensor_10, tensors['model.layers.1.mlp.gate_proj.weight'], tensors['model.layers.1.mlp.gate_proj.bias'])

    # model.layers.1.mlp.act_fn
    silu = aten.silu.default(linear_d5); del linear_d5

    # model.layers.1.mlp.up_proj
    linear_d6 = aten.linear.default(mul_tensor_10, tensors['model.layers.1.mlp.up_proj.weight'], tensors['model.layers.1.mlp.up_proj.bias']); del mul_tensor_10

    # model.layers.1.mlp
    mul_tensor_11 = aten.mul.Tensor(silu, linear_d6); del silu, linear_d6

    # model.layers.1.mlp.down_proj
    once_2 = collectives.once(tensors['model.layers.1.mlp.down_proj.bias'], 1, group)
    linear_d7 = aten.linear.default(mul_tensor_11, tensors['model.layers.1.mlp.down_proj.weight'], once_2); del mul_tensor_11, once_2
    all_reduce_2 = collectives.all_reduce(linear_d7, group); del linear_d7

    # model.layers.1
    add_tensor_7 = aten.add.Tensor(add_tensor_5, all_reduce_2); del add_tensor_5, all_reduce_2

    # model.norm
    pow_tensor_scalar_2 = aten.pow.Tensor_Scalar(add_tensor_7, 2)
    mean_dim_2 = aten.mean.dim(pow_tensor_scalar_2, [-1], True); del pow_tensor_scalar_2
    add_tensor_8 = aten.add.Tensor(mean_dim_2, 1e-06); del mean_dim_2
    rsqrt_d2 = aten.rsqrt.default(add_tensor_8); del add_tensor_8
    mul_tensor_12 = aten.mul.Tensor(add_tensor_7, rsqrt_d2); del add_tensor_7, rsqrt_d2
    mul_tensor_13 = aten.mul.Tensor(tensors['model.norm.weight'], mul_tensor_12); del mul_tensor_12

    # lm_head
    linear_d8 = aten.linear.default(mul_tensor_13, tensors['model.embed_tokens.weight']); del mul_tensor_13
    all_gather = collectives.all_gather(linear_d8, 2, [1, 101, 1], (((0, 51),), ((51, 101),)), group); del linear_d8
    return (all_gather,)
