import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxshard.core.units import format_bytes, format_count, format_seconds, parse_bytes, spell_bytes


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1024, "1.0 KiB"), (2**30 - 1, "1.0 GiB"), (3.2 * 2**30, "3.2 GiB")],
)
def test_format_bytes(nbytes, text):
    assert format_bytes(nbytes) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0 s"), (4e-5, "40 us"), (0.04153, "41.5 ms"), (0.9999, "1 s"), (113.5, "114 s"), (900, "15 min")],
)
def test_format_seconds(seconds, text):
    assert format_seconds(seconds) == text


def test_format_count():
    assert [format_count(n) for n in (70, 999_999, 11_307_321_344)] == ["70", "1M", "11.3B"]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2**20), st.sampled_from([1, 1000, 2**20, 10**9, 2**30]))
def test_a_spelled_size_reads_back_exactly(count, unit):
    assert parse_bytes(spell_bytes(count * unit)) == count * unit
