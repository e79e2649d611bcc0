from lab.report.spread import Spread, spread


def test_percentiles_are_by_nearest_rank():
    assert spread([None, *range(200, 0, -1)]) == Spread(100, 180, 190, 198)
    assert spread([3, 1, 2]) == Spread(2, 3, 3, 3)
    assert spread([None]) == Spread(None, None, None, None)
