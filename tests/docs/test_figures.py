"""The chart, and the figures behind it, are those of the records in benchmarks/results/."""

import runpy

from manual import PAGES, ROOT, rows_of, text_of

SCRIPT = runpy.run_path(str(ROOT / "scripts/speed_chart.py"))
SCORES = SCRIPT["tuned_scores"]()


def test_the_chart_is_up_to_date():
    assert text_of(SCRIPT["CHART"]) == SCRIPT["draw"](SCORES), "run `python scripts/speed_chart.py`"


def test_the_pages_give_the_charts_figures():
    tuned = {}
    for group, _, figure, *_ in (row for row in rows_of(text_of(PAGES["performance"])) if len(row) > 2):
        tuned.setdefault(group.strip("`"), figure)
    for group in (group for groups in SCRIPT["FAMILIES"].values() for group in groups):
        own_page = {"spmm": "sparse", "pruned": "pruning"}.get(group.partition(".")[0])
        page = text_of(PAGES[own_page]) if own_page else tuned[group]
        assert f"**{SCORES[group].mean:.2f}×**" in page, group
