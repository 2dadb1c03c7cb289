"""Stage 0, member 1 of its tensor group. Written by fxshard."""

import math
import operator

import torch

from fxshard.core import collectives, ops

aten = torch.ops.aten

# What each argument after the tensors is.
INPUTS = ['input:0', 'size:all_rows', 'size:first_row', 'size:batch', 'group', 'size:size_1', 'device', 'input:1', 'input:2']
RECEIVED = 0
# It returns this many tensors for the next stage, and then its results.
SENT = 0
RESULTS = ['output']


def recomputed_0(model_embed_tokens_weight, take):

    # model.embed_tokens
    embedding_range = ops.embedding_range(model_embed_tokens_weight, take, 0, 51, 101)
    return (embedding_range,)


def recomputed_1(all_reduce, model_layers_0_input_layernorm_weight, group, model_layers_0_self_attn_q_proj_weight, model_layers_0_self_attn_q_proj_bias, batch, size_1, model_layers_0_self_attn_k_proj_weight, model_layers_0_self_attn_k_proj_bias, model_layers_0_self_attn_v_proj_weight, model_layers_0_self_attn_v_proj_bias, reshape_d5, reshape_d6, take_1, take_2):

    # model.layers.0.input_layernorm
    pow_tensor_scalar = aten.pow.Tensor_Scalar(all_reduce, 2)
    mean_dim = aten.mean.dim(pow_tensor_scalar, [-1], True); del pow_tensor_scalar
    add_tensor = aten.add.Tensor(mean_dim, 1e-06); del mean_dim
    rsqrt = aten.rsqrt.default(add_tensor); del add_tensor
    mul_tensor = aten.mul.Tensor(all_reduce, rsqrt); del rsqrt
    mul_tensor_1 = aten.mul.Tensor(model_layers_0_input_layernorm_weight, mul_tensor); del mul_tensor
    enter = collectives.enter(mul_tensor_1, group); del mul_tensor_1

    # model.layers.0.self_attn.q_proj
    linear = aten.linear.default(enter, model_layers_0_self_attn_q_proj_weight, model_layers_0_self_attn_q_proj_bias)

    # model.layers.0.self_attn
    reshape = aten.reshape.default(linear, [batch, size_1, 2, 4]); del linear
    permute = aten.permute.default(reshape, [0, 2, 1, 3]); del reshape

    # model.layers.0.self_attn.k_proj
    linear_d1 = aten.linear.default(enter, model_layers_0_self_attn_k_proj_weight, model_layers_0_self_attn_k_proj_bias)

    # model.layers.0.self_attn
    reshape_d1 = aten.reshape.default(linear_d1, [batch, size_1, 1, 2]); del linear_d1
    permute_d1 = aten.permute.default(reshape_d1, [0, 2, 1, 3]); del reshape_d1

    # model.layers.0.self_attn.v_proj
    linear_d2 = aten.linear.default(enter, model_layers_0_self_attn_v_proj_weight, model_layers_0_self_attn_v_proj_bias); del enter

    # model.layers.0.self_attn
    reshape_d2 = aten.reshape.default(linear_d2, [batch, size_1, 1, 2]); del linear_d2
    permute_d2 = aten.permute.default(reshape_d2, [0, 2, 1, 3]); del reshape_d2
    mul_tensor_4 = aten.mul.Tensor(permute, reshape_d5)
    slice_tensor = aten.slice.Tensor(permute, 3, 0, 2, 1)
    slice_tensor_1 = aten.slice.Tensor(permute, 3, 2, 4, 1); del permute
    neg = aten.neg.default(slice_tensor_1); del slice_tensor_1
    cat_d1 = aten.cat.default([neg, slice_tensor], 3); del neg, slice_tensor
    mul_tensor_6 = aten.mul.Tensor(cat_d1, reshape_d6); del cat_d1
    add_tensor_2 = aten.add.Tensor(mul_tensor_4, mul_tensor_6); del mul_tensor_4, mul_tensor_6
    mul_tensor_7 = aten.mul.Tensor(permute_d1, take_1)
    slice_tensor_2 = aten.slice.Tensor(permute_d1, 3, 0, 1, 1)
    slice_tensor_3 = aten.slice.Tensor(permute_d1, 3, 1, 2, 1); del permute_d1
    neg_d1 = aten.neg.default(slice_tensor_3); del slice_tensor_3
    cat_d2 = aten.cat.default([neg_d1, slice_tensor_2], 3); del neg_d1, slice_tensor_2
    mul_tensor_8 = aten.mul.Tensor(cat_d2, take_2); del cat_d2
    add_tensor_3 = aten.add.Tensor(mul_tensor_7, mul_tensor_8); del mul_tensor_7, mul_tensor_8
    cat_d3 = aten.cat.default([add_tensor_3], 2); del add_tensor_3
    cat_d4 = aten.cat.default([permute_d2], 2); del permute_d2
    return (add_tensor_2, cat_d3, cat_d4)


def recomputed_2(all_gather_1, group, add_tensor_2, enter_1, where_scalar_other, batch, size_1, model_layers_0_self_attn_o_proj_bias, model_layers_0_self_attn_o_proj_weight):

    # model.layers.0.self_attn
    enter_2 = collectives.enter(all_gather_1, group)
    grouped_attention = ops.grouped_attention(add_tensor_2, enter_1, enter_2, where_scalar_other, (2,), 0.0, False, 0.5); del enter_2
    permute_d3 = aten.permute.default(grouped_attention, [0, 2, 1, 3]); del grouped_attention
    reshape_d13 = aten.reshape.default(permute_d3, [batch, size_1, 8]); del permute_d3

    # model.layers.0.self_attn.o_proj
    once = collectives.once(model_layers_0_self_attn_o_proj_bias, 1, group)
    linear_d3 = aten.linear.default(reshape_d13, model_layers_0_self_attn_o_proj_weight, once); del reshape_d13, once
    return (linear_d3,)


def recomputed_3(add_tensor_4, model_layers_0_post_attention_layernorm_weight, group, model_layers_0_mlp_gate_proj_weight, model_layers_0_mlp_gate_proj_bias, model_layers_0_mlp_up_proj_weight, model_layers_0_mlp_up_proj_bias, model_layers_0_mlp_down_proj_bias, model_layers_0_mlp_down_proj_weight):

    # model.layers.0.post_attention_layernorm
    pow_tensor_scalar_1 = aten.pow.Tensor_Scalar(add_tensor_4, 2)
    mean_dim_1 = aten.mean.dim(pow_tensor_scalar_1, [-1], True); del pow_tensor_scalar_1
    add_tensor_5 = aten.add.Tensor(mean_dim_1, 1e-06); del mean_dim_1
    rsqrt_d1 = aten.rsqrt.default(add_tensor_5); del add_tensor_5
    mul_tensor_9 = aten.mul.Tensor(add_tensor_4, rsqrt_d1); del rsqrt_d1
    mul_tensor_10 = aten.mul.Tensor(model_layers_0_post_attention_layernorm_weight, mul_tensor_9); del mul_tensor_9
    enter_3 = collectives.enter(mul_tensor_10, group); del mul_tensor_10

    # model.layers.0.mlp.gate_proj
    linear_d4 = aten.linear.default(enter_3, model_layers_0_mlp_gate_proj_weight, model_layers_0_mlp_gate_proj_bias)

    # model.layers.0.mlp.act_fn
    silu = aten.silu.default(linear_d4); del linear_d4

    # model.layers.0.mlp.up_proj
    linear_d5 = aten.linear.default(enter_3, model_layers_0_mlp_up_proj_weight, model_layers_0_mlp_up_proj_bias); del enter_3

    # model.layers.0.mlp
    mul_tensor_11 = aten.mul.Tensor(silu, linear_d5); del silu, linear_d5

    # model.layers.0.mlp.down_proj
    once_1 = collectives.once(model_layers_0_mlp_down_proj_bias, 1, group)
    linear_d6 = aten.linear.default(mul_tensor_11, model_layers_0_mlp_down_proj_weight, once_1); del mul_tensor_11, once_1
    return (linear_d6,)


def recomputed_4(add_tensor_6, model_layers_1_input_layernorm_weight, group, model_layers_1_self_attn_q_proj_weight, model_layers_1_self_attn_q_proj_bias, batch, size_1, model_layers_1_self_attn_k_proj_weight, model_layers_1_self_attn_k_proj_bias, model_layers_1_self_attn_v_proj_weight, model_layers_1_self_attn_v_proj_bias, reshape_d5, reshape_d6, where_scalar_other, model_layers_1_self_attn_o_proj_bias, model_layers_1_self_attn_o_proj_weight):

    # model.layers.1.input_layernorm
    pow_tensor_scalar_2 = aten.pow.Tensor_Scalar(add_tensor_6, 2)
    mean_dim_2 = aten.mean.dim(pow_tensor_scalar_2, [-1], True); del pow_tensor_scalar_2
    add_tensor_7 = aten.add.Tensor(mean_dim_2, 1e-06); del mean_dim_2
    rsqrt_d2 = aten.rsqrt.default(add_tensor_7); del add_tensor_7
    mul_tensor_12 = aten.mul.Tensor(add_tensor_6, rsqrt_d2); del rsqrt_d2
    mul_tensor_13 = aten.mul.Tensor(model_layers_1_input_layernorm_weight, mul_tensor_12); del mul_tensor_12
    enter_4 = collectives.enter(mul_tensor_13, group)

    # model.layers.1.self_attn.q_proj
    linear_d7 = aten.linear.default(enter_4, model_layers_1_self_attn_q_proj_weight, model_layers_1_self_attn_q_proj_bias); del enter_4

    # model.layers.1.self_attn
    reshape_d14 = aten.reshape.default(linear_d7, [batch, size_1, 1, 4]); del linear_d7
    permute_d4 = aten.permute.default(reshape_d14, [0, 2, 1, 3]); del reshape_d14

    # model.layers.1.self_attn.k_proj
    linear_d8 = aten.linear.default(mul_tensor_13, model_layers_1_self_attn_k_proj_weight, model_layers_1_self_attn_k_proj_bias)

    # model.layers.1.self_attn
    reshape_d15 = aten.reshape.default(linear_d8, [batch, size_1, 1, 4]); del linear_d8
    permute_d5 = aten.permute.default(reshape_d15, [0, 2, 1, 3]); del reshape_d15

    # model.layers.1.self_attn.v_proj
    linear_d9 = aten.linear.default(mul_tensor_13, model_layers_1_self_attn_v_proj_weight, model_layers_1_self_attn_v_proj_bias); del mul_tensor_13

    # model.layers.1.self_attn
    reshape_d16 = aten.reshape.default(linear_d9, [batch, size_1, 1, 4]); del linear_d9
    permute_d6 = aten.permute.default(reshape_d16, [0, 2, 1, 3]); del reshape_d16
    mul_tensor_14 = aten.mul.Tensor(permute_d4, reshape_d5)
    slice_tensor_4 = aten.slice.Tensor(permute_d4, 3, 0, 2, 1)
    slice_tensor_5 = aten.slice.Tensor(permute_d4, 3, 2, 4, 1); del permute_d4
    neg_d2 = aten.neg.default(slice_tensor_5); del slice_tensor_5
    cat_d5 = aten.cat.default([neg_d2, slice_tensor_4], 3); del neg_d2, slice_tensor_4
    mul_tensor_15 = aten.mul.Tensor(cat_d5, reshape_d6); del cat_d5
    add_tensor_8 = aten.add.Tensor(mul_tensor_14, mul_tensor_15); del mul_tensor_14, mul_tensor_15
    mul_tensor_16 = aten.mul.Tensor(permute_d5, reshape_d5)
    slice_tensor_6 = aten.slice.Tensor(permute_d5, 3, 0, 2, 1)
    slice_tensor_7 = aten.slice.Tensor(permute_d5, 3, 2, 4, 1); del permute_d5
    neg_d3 = aten.neg.default(slice_tensor_7); del slice_tensor_7
    cat_d6 = aten.cat.default([neg_d3, slice_tensor_6], 3); del neg_d3, slice_tensor_6
    mul_tensor_17 = aten.mul.Tensor(cat_d6, reshape_d6); del cat_d6
    add_tensor_9 = aten.add.Tensor(mul_tensor_16, mul_tensor_17); del mul_tensor_16, mul_tensor_17
    cat_d7 = aten.cat.default([add_tensor_9], 2); del add_tensor_9
    cat_d8 = aten.cat.default([permute_d6], 2); del permute_d6
    enter_5 = collectives.enter(cat_d7, group); del cat_d7
    enter_6 = collectives.enter(cat_d8, group); del cat_d8
    grouped_attention_1 = ops.grouped_attention(add_tensor_8, enter_5, enter_6, where_scalar_other, (1,), 0.0, False, 0.5); del add_tensor_8, enter_5, enter_6
    permute_d7 = aten.permute.default(grouped_attention_1, [0, 2, 1, 3]); del grouped_attention_1
    reshape_d17 = aten.reshape.default(permute_d7, [batch, size_1, 4]); del permute_d7

    # model.layers.1.self_attn.o_proj
    once_2 = collectives.once(model_layers_1_self_attn_o_proj_bias, 1, group)
    linear_d10 = aten.linear.default(reshape_d17, model_layers_1_self_attn_o_proj_weight, once_2); del reshape_d17, once_2
    return (linear_d10,)


def recomputed_5(add_tensor_10, model_layers_1_post_attention_layernorm_weight, group, model_layers_1_mlp_gate_proj_weight, model_layers_1_mlp_gate_proj_bias, model_layers_1_mlp_up_proj_weight, model_layers_1_mlp_up_proj_bias, model_layers_1_mlp_down_proj_bias, model_layers_1_mlp_down_proj_weight):

    # model.layers.1.post_attention_layernorm
    pow_tensor_scalar_3 = aten.pow.Tensor_Scalar(add_tensor_10, 2)
    mean_dim_3 = aten.mean.dim(pow_tensor_scalar_3, [-1], True); del pow_tensor_scalar_3
    add_tensor_11 = aten.add.Tensor(mean_dim_3, 1e-06); del mean_dim_3
    rsqrt_d3 = aten.rsqrt.default(add_tensor_11); del add_tensor_11
    mul_tensor_18 = aten.mul.Tensor(add_tensor_10, rsqrt_d3); del rsqrt_d3
    mul_tensor_19 = aten.mul.Tensor(model_layers_1_post_attention_layernorm_weight, mul_tensor_18); del mul_tensor_18
    enter_7 = collectives.enter(mul_tensor_19, group); del mul_tensor_19

    # model.layers.1.mlp.gate_proj
    linear_d11 = aten.linear.default(enter_7, model_layers_1_mlp_gate_proj_weight, model_layers_1_mlp_gate_proj_bias)

    # model.layers.1.mlp.act_fn
    silu_d1 = aten.silu.default(linear_d11); del linear_d11

    # model.layers.1.mlp.up_proj
    linear_d12 = aten.linear.default(enter_7, model_layers_1_mlp_up_proj_weight, model_layers_1_mlp_up_proj_bias); del enter_7

    # model.layers.1.mlp
    mul_tensor_20 = aten.mul.Tensor(silu_d1, linear_d12); del silu_d1, linear_d12

    # model.layers.1.mlp.down_proj
    once_3 = collectives.once(model_layers_1_mlp_down_proj_bias, 1, group)
    linear_d13 = aten.linear.default(mul_tensor_20, model_layers_1_mlp_down_proj_weight, once_3); del mul_tensor_20, once_3
    return (linear_d13,)


def recomputed_6(model_norm_weight, mul_tensor_21, group, model_embed_tokens_weight, mul, reshape_d19):

    # model.norm
    mul_tensor_22 = aten.mul.Tensor(model_norm_weight, mul_tensor_21)
    enter_8 = collectives.enter(mul_tensor_22, group); del mul_tensor_22

    # lm_head
    linear_d14 = aten.linear.default(enter_8, model_embed_tokens_weight); del enter_8

    # the model
    reshape_d18 = aten.reshape.default(linear_d14, [mul, 50]); del linear_d14
    class_statistics = ops.class_statistics(reshape_d18, reshape_d19, 51, 101, -100); del reshape_d18
    return (class_statistics,)


def forward(tensors, input_ids, all_rows, first_row, batch, group, size_1, device_1, attention_mask, labels):
    add = batch + first_row
    take = ops.take(input_ids, 0, [1, all_rows, 1], [[first_row, add]])
    recompute = ops.recompute(recomputed_0, tensors['model.embed_tokens.weight'], take); del take
    getitem = recompute[0]

    # model.embed_tokens
    all_reduce = collectives.all_reduce(getitem, group)

    # model
    arange = aten.arange.default(size_1, device=device_1, pin_memory=False)
    add_tensor_1 = aten.add.Tensor(arange, 0); del arange
    reshape_d3 = aten.reshape.default(add_tensor_1, [1, size_1]); del add_tensor_1

    # model.rotary_emb
    reshape_d4 = aten.reshape.default(reshape_d3, [1, size_1, 1])
    to_dtype = aten.to.dtype(reshape_d4, torch.float32); del reshape_d4
    mul_tensor_2 = aten.mul.Tensor(to_dtype, tensors['model.rotary_emb.inv_freq']); del to_dtype
    cat = aten.cat.default([mul_tensor_2, mul_tensor_2], 2); del mul_tensor_2
    cos = aten.cos.default(cat)
    mul_tensor_3 = aten.mul.Tensor(cos, 1.0); del cos

    # model.layers.0.self_attn
    reshape_d5 = aten.reshape.default(mul_tensor_3, [1, 1, size_1, 4]); del mul_tensor_3

    # model.rotary_emb
    sin = aten.sin.default(cat); del cat
    mul_tensor_5 = aten.mul.Tensor(sin, 1.0); del sin

    # model.layers.0.self_attn
    reshape_d6 = aten.reshape.default(mul_tensor_5, [1, 1, size_1, 4]); del mul_tensor_5
    take_1 = ops.take(reshape_d5, 3, (2, 2, 1), ((1, 2),))
    take_2 = ops.take(reshape_d6, 3, (2, 2, 1), ((1, 2),))
    recompute_1 = ops.recompute(recomputed_1, all_reduce, tensors['model.layers.0.input_layernorm.weight'], group, tensors['model.layers.0.self_attn.q_proj.weight'], tensors['model.layers.0.self_attn.q_proj.bias'], batch, size_1, tensors['model.layers.0.self_attn.k_proj.weight'], tensors['model.layers.0.self_attn.k_proj.bias'], tensors['model.layers.0.self_attn.v_proj.weight'], tensors['model.layers.0.self_attn.v_proj.bias'], reshape_d5, reshape_d6, take_1, take_2); del take_1, take_2
    getitem_1 = recompute_1[0]
    getitem_2 = recompute_1[1]
    getitem_3 = recompute_1[2]

    # model
    reshape_d7 = aten.reshape.default(reshape_d3, [1, 1, size_1]); del reshape_d3
    reshape_d8 = aten.reshape.default(reshape_d7, [1, 1, size_1, 1])
    reshape_d9 = aten.reshape.default(reshape_d7, [1, 1, 1, size_1]); del reshape_d7
    le_tensor = aten.le.Tensor(reshape_d9, reshape_d8); del reshape_d8
    full = aten.full.default([], 1, dtype=torch.bool, device=device_1)
    __and___tensor = aten.__and__.Tensor(full, le_tensor); del full, le_tensor
    to_dtype_1 = aten.to.dtype(attention_mask, torch.bool)
    arange_d1 = aten.arange.default(all_rows, device=device_1, pin_memory=False)
    take_3 = ops.take(arange_d1, 0, [1, all_rows, 1], [[first_row, add]]); del arange_d1
    reshape_d10 = aten.reshape.default(take_3, [batch, 1]); del take_3
    reshape_d11 = aten.reshape.default(reshape_d10, [batch, 1, 1]); del reshape_d10
    reshape_d12 = aten.reshape.default(reshape_d11, [batch, 1, 1, 1]); del reshape_d11
    index_tensor = aten.index.Tensor(to_dtype_1, [reshape_d12, reshape_d9]); del to_dtype_1, reshape_d12, reshape_d9
    __and___tensor_1 = aten.__and__.Tensor(__and___tensor, index_tensor); del __and___tensor, index_tensor

    # model.layers.0.self_attn
    full_d1 = aten.full.default([], 0, dtype=torch.float32, device=device_1)
    where_scalar_other = aten.where.ScalarOther(__and___tensor_1, full_d1, float('-inf')); del __and___tensor_1, full_d1
    all_gather = collectives.all_gather(getitem_2, 3, [2, 2, 1], (((0, 1),), ((1, 2),)), group)
    enter_1 = collectives.enter(all_gather, group); del all_gather
    all_gather_1 = collectives.all_gather(getitem_3, 3, [1, 2, 2], (((0, 1),), ((1, 2),)), group)
    recompute_2 = ops.recompute(recomputed_2, all_gather_1, group, getitem_1, enter_1, where_scalar_other, batch, size_1, tensors['model.layers.0.self_attn.o_proj.bias'], tensors['model.layers.0.self_attn.o_proj.weight']); del all_gather_1, enter_1
    getitem_4 = recompute_2[0]

    # model.layers.0.self_attn.o_proj
    all_reduce_1 = collectives.all_reduce(getitem_4, group)

    # model.layers.0
    add_tensor_4 = aten.add.Tensor(all_reduce, all_reduce_1); del all_reduce, all_reduce_1
    recompute_3 = ops.recompute(recomputed_3, add_tensor_4, tensors['model.layers.0.post_attention_layernorm.weight'], group, tensors['model.layers.0.mlp.gate_proj.weight'], tensors['model.layers.0.mlp.gate_proj.bias'], tensors['model.layers.0.mlp.up_proj.weight'], tensors['model.layers.0.mlp.up_proj.bias'], tensors['model.layers.0.mlp.down_proj.bias'], tensors['model.layers.0.mlp.down_proj.weight'])
    getitem_5 = recompute_3[0]

    # model.layers.0.mlp.down_proj
    all_reduce_2 = collectives.all_reduce(getitem_5, group)

    # model.layers.0
    add_tensor_6 = aten.add.Tensor(add_tensor_4, all_reduce_2); del add_tensor_4, all_reduce_2
    recompute_4 = ops.recompute(recomputed_4, add_tensor_6, tensors['model.layers.1.input_layernorm.weight'], group, tensors['model.layers.1.self_attn.q_proj.weight'], tensors['model.layers.1.self_attn.q_proj.bias'], batch, size_1, tensors['model.layers.1.self_attn.k_proj.weight'], tensors['model.layers.1.self_attn.k_proj.bias'], tensors['model.layers.1.self_attn.v_proj.weight'], tensors['model.layers.1.self_attn.v_proj.bias'], reshape_d5, reshape_d6, where_scalar_other, tensors['model.layers.1.self_attn.o_proj.bias'], tensors['model.layers.1.self_attn.o_proj.weight']); del reshape_d5, reshape_d6, where_scalar_other
    getitem_6 = recompute_4[0]

    # model.layers.1.self_attn.o_proj
    all_reduce_3 = collectives.all_reduce(getitem_6, group)

    # model.layers.1
    add_tensor_10 = aten.add.Tensor(add_tensor_6, all_reduce_3); del add_tensor_6, all_reduce_3
    recompute_5 = ops.recompute(recomputed_5, add_tensor_10, tensors['model.layers.1.post_attention_layernorm.weight'], group, tensors['model.layers.1.mlp.gate_proj.weight'], tensors['model.layers.1.mlp.gate_proj.bias'], tensors['model.layers.1.mlp.up_proj.weight'], tensors['model.layers.1.mlp.up_proj.bias'], tensors['model.layers.1.mlp.down_proj.bias'], tensors['model.layers.1.mlp.down_proj.weight'])
    getitem_7 = recompute_5[0]

    # model.layers.1.mlp.down_proj
    all_reduce_4 = collectives.all_reduce(getitem_7, group)

    # model.layers.1
    add_tensor_12 = aten.add.Tensor(add_tensor_10, all_reduce_4); del add_tensor_10, all_reduce_4

    # model.norm
    pow_tensor_scalar_4 = aten.pow.Tensor_Scalar(add_tensor_12, 2)
    mean_dim_4 = aten.mean.dim(pow_tensor_scalar_4, [-1], True); del pow_tensor_scalar_4
    add_tensor_13 = aten.add.Tensor(mean_dim_4, 1e-06); del mean_dim_4
    rsqrt_d4 = aten.rsqrt.default(add_tensor_13); del add_tensor_13
    mul_tensor_21 = aten.mul.Tensor(add_tensor_12, rsqrt_d4); del add_tensor_12, rsqrt_d4
    mul = batch * size_1

    # the model
    take_4 = ops.take(labels, 0, [1, all_rows, 1], [[first_row, add]])
    pad = aten.pad.default(take_4, [0, 1], 'constant', -100.0); del take_4
    slice_tensor_8 = aten.slice.Tensor(pad, 1, 1, 9223372036854775807, 1); del pad
    contiguous = aten.contiguous.default(slice_tensor_8); del slice_tensor_8
    reshape_d19 = aten.reshape.default(contiguous, [mul]); del contiguous
    recompute_6 = ops.recompute(recomputed_6, tensors['model.norm.weight'], mul_tensor_21, group, tensors['model.embed_tokens.weight'], mul, reshape_d19); del mul_tensor_21
    getitem_8 = recompute_6[0]
    all_gather_2 = collectives.all_gather(getitem_8, 0, [1, 2, 1], (((0, 1),), ((1, 2),)), group)
    cross_entropy_of = ops.cross_entropy_of(all_gather_2, reshape_d19, 0, -100, torch.float32); del all_gather_2, reshape_d19
    sum = aten.sum.default(cross_entropy_of); del cross_entropy_of
    pad_d1 = aten.pad.default(labels, [0, 1], 'constant', -100.0)
    slice_tensor_9 = aten.slice.Tensor(pad_d1, 1, 1, 9223372036854775807, 1); del pad_d1
    contiguous_d1 = aten.contiguous.default(slice_tensor_9); del slice_tensor_9
    mul_1 = all_rows * size_1
    reshape_d20 = aten.reshape.default(contiguous_d1, [mul_1]); del contiguous_d1
    label_weight = ops.label_weight(reshape_d20, None, -100); del reshape_d20
    div_tensor = aten.div.Tensor(sum, label_weight); del sum, label_weight
    return (div_tensor,)
