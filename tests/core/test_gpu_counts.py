import itertools

import pytest

from fxshard import FxshardError
from fxshard.core.gpu_counts import is_several, parse_gpu_counts, spell_gpu_counts
from fxshard.options import check_options


@pytest.mark.parametrize(
    "typed",
    [
        "2-5",
        "2..5",
        "2\u20135",
        " 2 - 5 ",
        "2 to 5",
        "2,3,4,5",
        "5,2-4,3,",
        "[2, 3, 4, 5]",
        range(2, 6),
        [5, 4, 3, 2],
    ],
    ids=ascii,
)
def test_a_range_as_people_type_it(typed):
    assert is_several(typed) and parse_gpu_counts(typed) == (2, 3, 4, 5)
    with pytest.raises(FxshardError, match=r"one count here.*sweep"):
        check_options(gpus=typed)


def test_steps_lists_and_single_counts():
    assert parse_gpu_counts("1,8-32:8") == (1, 8, 16, 24, 32)
    assert spell_gpu_counts(parse_gpu_counts("16,2-8")) == "2-8,16"
    assert parse_gpu_counts(8) == parse_gpu_counts("8") == (8,)
    assert not any(map(is_several, (8, "8", "-8", "8.0", None)))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("16-2", "Write 2-16"),
        ("2-1000", "more than 128 counts"),
        ("1-999999999999999", "more than 128 counts"),
        (range(1, 10**30), "more than 128 counts"),
        (itertools.count(1), "more than 128 counts"),
        ("16380-16390", "from 1 to 16,384"),
        ([2, 2.5], "whole number"),
        ([], "no counts"),
        *(
            (typed, "such as 2-16")
            for typed in ("0-4", "2-", "2-4-8", "1,024", "2,,4", "2-8:0", "2-" + "9" * 5000)
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_range(typed, words):
    with pytest.raises(FxshardError, match=words):
        parse_gpu_counts(typed)
