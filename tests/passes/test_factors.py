"""Dims as products and concatenations of factors."""

import pytest
import torch

from fxshard.core.sizes import symbol
from fxshard.passes.factors import (
    DimClasses,
    concatenation_of,
    factors,
    find,
    product_of,
    regroup,
    section,
    selected,
    terms,
    unify,
)


@pytest.fixture
def classes():
    return DimClasses()


def sizes(dims):
    return [dim.size for dim in dims]


def test_a_reshape_shows_that_a_dim_is_a_product(classes):
    batch, width = classes.new(symbol("batch")), classes.new(24)
    (rows, heads, head), mixed = regroup(classes, [batch, width], [symbol("batch"), 6, 4])
    assert (rows, factors(width), mixed) == (batch, [heads, head], [])
    (flat, _), _ = regroup(classes, [rows, heads, head], [6 * symbol("batch"), 4])
    assert factors(flat) == [batch, heads]


def test_a_reshape_that_cuts_across_factors_mixes_them(classes):
    dims = [classes.new(2), classes.new(3), classes.new(5)]
    new_dims, mixed = regroup(classes, dims, [3, 2, 5])
    assert mixed == dims[:2]
    assert sizes(new_dims) == [3, 2, 5]
    assert new_dims[2] is dims[2]


def test_slices_show_that_a_dim_is_a_concatenation(classes):
    fused = classes.new(12)
    query, key, value = (section(fused, *span) for span in [(0, 8), (8, 10), (10, 12)])
    assert terms(fused) == [(query,), (key,), (value,)]
    assert section(fused, 8, 10) is key


def test_a_slice_may_take_only_the_outermost_factor_of_a_product(classes):
    head = classes.new(4)
    width = product_of([classes.new(6), head])
    assert sizes(factors(section(width, 4, 12))) == [2, 4]
    assert factors(section(width, 4, 12))[1] is head
    assert section(width, 2, 12) is None


def test_the_dim_with_parts_represents_its_class_however_large_the_other_class_is(classes):
    plain = [classes.new(6) for _ in range(5)]
    for dim in plain[1:]:
        assert unify(plain[0], dim)
    structured = product_of([classes.new(2), classes.new(3)])
    assert unify(structured, plain[3])
    assert {find(dim) for dim in plain} == {structured}


def test_products_are_unified_factor_by_factor(classes):
    coarse = product_of([classes.new(6), classes.new(4)])
    fine = product_of([classes.new(2), classes.new(3), classes.new(4)])
    assert unify(coarse, fine)
    assert factors(coarse) == factors(fine)
    assert sizes(factors(coarse)) == [2, 3, 4]


def test_products_in_another_order_disagree(classes):
    a, b = (product_of([classes.new(size) for size in order]) for order in [(2, 3), (3, 2)])
    assert not unify(a, b)


def test_concatenations_are_unified_piece_by_piece(classes):
    a, b = (concatenation_of([classes.new(size) for size in pieces]) for pieces in [(2, 4), (2, 1, 3)])
    assert unify(a, b)
    assert terms(a) == terms(b)
    assert [sizes(term) for term in terms(a)] == [[2], [], [3]]


def test_selected_heads_of_a_fused_projection_are_those_that_torch_indexes(classes):
    heads = classes.new(4)
    fused = concatenation_of([product_of([classes.new(2), heads, classes.new(3)]), classes.new(5)])
    indices = [i for span in selected(fused, {heads: ((1, 3),)}) for i in range(*span)]
    assert indices == [*torch.arange(24).view(2, 4, 3)[:, 1:3].flatten().tolist(), *range(24, 29)]
