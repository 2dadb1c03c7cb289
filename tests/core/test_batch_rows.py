from itertools import product

import pytest

from fxshard.core.batch_rows import divide, replica_rows, rows_by_replica


def test_an_even_division_has_the_longer_parts_first():
    assert divide(range(3, 10), 3) == [range(3, 6), range(6, 8), range(8, 10)]
    assert divide(range(2), 3) == [range(1), range(1, 2)]
    assert all(rows_by_replica(rows, 3, (5, 5, 5)) == rows_by_replica(rows, 3) for rows in range(20))


@pytest.mark.parametrize("shares", [(3, 1), (1, 7, 2), (40, 1, 1), (5, 5, 4)], ids=str)
def test_the_last_replica_finishes_as_early_as_it_can(shares):
    def finish(counts):
        return max(count / share for count, share in zip(counts, shares))

    dp, fewer = len(shares), (1,) * len(shares)
    assert rows_by_replica(sum(shares), dp, shares) == shares
    for rows in range(dp, 15):
        counts = rows_by_replica(rows, dp, shares)
        divisions = [each for each in product(range(1, rows + 1), repeat=dp) if sum(each) == rows]
        assert counts in divisions and finish(counts) == min(map(finish, divisions))
        assert all(count >= before for count, before in zip(counts, fewer))
        assert [row for part in replica_rows(range(rows), dp, shares) for row in part] == list(range(rows))
        fewer = counts
