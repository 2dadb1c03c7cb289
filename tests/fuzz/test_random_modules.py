import pytest

from tests.fuzz.trials import in_float64, trial


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_modules_match_their_split_models(first):
    with in_float64():
        counts = [trial(seed) for seed in range(first, first + 10)]
    assert sum(each["matched"] for each in counts) >= 40  # of 60 calls; the others are invalid or empty
