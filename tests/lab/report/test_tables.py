from lab.report.tables import Column


def test_seeds_show_as_mean_and_range():
    column = Column("x", lambda value: value, missing="never")
    assert column.cell([1, 2, 6]) == "3 (1..6)"
    assert column.cell([2, 2]) == "2"
    assert column.cell([2, None]) == "2 (1 of 2: never)"
