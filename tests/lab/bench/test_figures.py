from lab.bench.figures import Figures, in_turn


def test_every_round_has_each_arm_and_another_goes_first():
    assert "".join(in_turn("abc", 3)) == "abc" + "bca" + "cab"


def test_medians_are_compared_with_the_higher_baseline_of_each_column():
    figures = Figures("", "arm", ["b", "c", "absent"])
    for row, column, values in [
        ("a", "x", [200, 9000, 300]),
        ("b", "x", [100]),
        ("c", "x", [150]),
        ("b", "y", [4]),
        ("c", "y", [2]),
    ]:
        for value in values:
            figures.add(row, column, value)
    table = figures.table()
    assert table.header == ["arm", "x", "x / c", "y", "y / b"]
    assert table.rows[0] == ["a", "300 (200..9,000)", "2.00x", "-", "-"]
    assert table.rows[2] == ["c", "150", "1.00x", "2.0", "0.50x"]
