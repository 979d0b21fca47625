"""The manual's speed figures are those of the newest records in benchmarks/results/."""

import json
import re
from pathlib import Path

import pytest
import speed_page
from manual import PAGES, prose_of, text_of
from speed_page import newest_groups


def write_record(path: Path, day: int, commit: str, speedups: dict[str, float]) -> None:
    """Each case is named "GROUP CASE"."""
    races = [
        {
            "group": name.split()[0],
            "name": name,
            "cache": "cold",
            "timings": [
                {"name": "torch", "role": "peer", "seconds": speedup},
                {"name": "tuned", "role": "candidate", "seconds": 1.0},
            ],
        }
        for name, speedup in speedups.items()
    ]
    machine = {"date": f"2026-01-{day:02}T00:00:00+00:00", "commit": commit}
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"version": 1, "machine": machine, "settings": {}, "bytes_per_second": 1, "races": races})
    )


def test_the_generated_figures_are_up_to_date() -> None:
    for path, text in speed_page.generate().items():
        assert text_of(path) == text, f"{path.name} is out of date: run `python scripts/speed_page.py`"


def test_each_group_comes_from_its_newest_finished_record(tmp_path: Path) -> None:
    write_record(tmp_path / "h100-all.json", 1, "old", {"a one": 2, "a dropped": 9, "b one": 3})
    write_record(tmp_path / "h100/a.json", 2, "new", {"a one": 4})
    write_record(tmp_path / "h100/a.partial.json", 3, "newer", {"a one": 5})
    write_record(tmp_path / "hopper-hidden-all.json", 4, "newest", {"b one": 6})
    found = {name: group.speedups for name, group in newest_groups("h100", tmp_path).items()}
    assert found == {"a": [4], "b": [3]}


def test_the_records_of_one_commit_complete_each_other(tmp_path: Path) -> None:
    write_record(tmp_path / "h100-small.json", 1, "same", {"a small": 2, "a large": 9})
    write_record(tmp_path / "h100-large.json", 2, "same", {"a large": 8})
    assert newest_groups("h100", tmp_path)["a"].mean == pytest.approx(4)


@pytest.mark.parametrize("name", PAGES)
def test_no_speed_figure_is_written_by_hand_elsewhere(name: str) -> None:
    by_hand = speed_page.BLOCK.sub("", prose_of(PAGES[name])).partition("\n## Figures without a record\n")[0]
    assert re.findall(r"\d\.\d+×|\d (?:µs|TFLOP/s|TOP/s|GB/s)", by_hand) == []
