import pytest

import packing

LENGTHS = [6, 8, 5, 2, 4, 9, 1, 3]


def test_each_row_is_its_packers_result():
    classes = [0, 1] * 4
    rows = packing.compare(iter(LENGTHS), 10, classes=iter(classes), effort="fast")
    assert [row.algorithm for row in rows] == list(packing.ALGORITHMS)
    for row in rows:
        expected = packing.pack(LENGTHS, 10, algorithm=row.algorithm, classes=classes)
        assert row.packing == expected
        assert (row.num_bins, row.utilization) == (len(expected), expected.utilization)
        assert row.gap == row.num_bins - rows.lower_bound >= 0
    assert str(rows).split()[:4] == ["algorithm", "bins", "gap", "utilization"]
    assert rows._repr_html_().count("<tr>") == len(str(rows).splitlines()) == 1 + len(rows)


def test_fewer_bins_have_a_shorter_bar(tmp_path):
    tree = packing.PrefixTree([[7] * 8 + [last] for last in range(6)])
    rows = packing.compare(tree, 10)
    assert (rows[-1].algorithm, rows[-1].num_bins, rows[0].num_bins) == (
        "fewest_bins, shared",
        3,
        6,
    )
    bars = rows.plot(tmp_path / "plot.png").axes[0].patches
    assert [bar.get_width() for bar in bars] == [row.num_bins for row in rows]


def test_bad_input():
    with pytest.raises(packing.PackingError, match="has no option ranks"):
        packing.compare(LENGTHS, 10, ranks=2)
    with pytest.raises(packing.OversizeError):
        packing.compare(LENGTHS, 8)


def test_a_result_equals_its_lists():
    bins = packing.best_fit_decreasing([700, 200, 900, 300, 100], capacity=1000)
    assert bins == [[2, 4], [0, 3], [1]] == bins
    assert bins != [[0, 3], [2, 4], [1]]
    plan = packing.schedule(LENGTHS, 10, ranks=2)
    assert plan == plan.tolist()
