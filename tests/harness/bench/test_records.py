import pytest
from typer.testing import CliRunner

from opsmith._cli import app
from opsmith._harness.bench import records
from opsmith._harness.bench.compare import compare
from opsmith._harness.bench.launches import short_name


def test_a_group_gets_its_geometric_mean_and_worst_case(made_up_record):
    record = made_up_record((1, 8), (2, 1), (None, 1))
    score = record.score("case", "tuned")
    assert (score.mean, score.worst, score.worst_case, score.cases) == (pytest.approx(2), 0.5, "case 1", 2)
    assert "2.000× on 2" in str(record)


def test_a_gap_within_the_control_is_a_tie(made_up_record):
    assert made_up_record((1.05, 1), control=0.06).races[0].is_tie("tuned")
    assert not made_up_record((1.05, 1), control=0.01).races[0].is_tie("tuned")


@pytest.mark.parametrize(
    ("times", "control", "verdict"),
    [
        ((1.1, 1), 0.005, "slower"),
        ((0.9, 1), 0.005, "faster"),
        ((1.015, 1), 0.005, "same"),
        ((1.1, 1), 0.12, "same"),  # a noisy run
        ((1.3, 1.3), 0.005, "same"),  # a throttled card
        ((1, 0.7), 0.005, "same"),  # a faster PyTorch
        ((None, 1), 0.005, "broken"),
    ],
)
def test_regressions_are_told_from_noise(made_up_record, tmp_path, times, control, verdict):
    old, new = made_up_record((1, 1)), made_up_record(times, (1, 1), control=control)
    assert [change.verdict for change in compare(old, new)] == [verdict, "added"]
    (tmp_path / "old.json").write_text(records.to_json(old))
    (tmp_path / "new.json").write_text(records.to_json(new))
    ran = CliRunner().invoke(app, ["bench", "--compare", f"{tmp_path}/old.json", f"{tmp_path}/new.json"])
    assert ran.exit_code == (verdict in ("slower", "broken")) and f"1 {verdict}" in ran.stdout


def test_other_cards_and_other_cases_are_not_compared(made_up_record):
    with pytest.raises(ValueError, match="device is A card, the other's B"):
        compare(made_up_record((1, 1)), made_up_record((1, 1), device="B"))
    with pytest.raises(ValueError, match="in common"):
        compare(made_up_record((1, 1)), made_up_record((1, 1), name="other"))


def test_a_record_reads_back(made_up_record, tmp_path):
    record = made_up_record((1.5e-6, 2e-6), (None, 1), control=0.0, name='µ "x"')
    (tmp_path / "r.json").write_bytes(records.to_json(record).encode("utf-16"))
    assert records.read(tmp_path / "r.json") == record


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version is 2"),
        ('"seconds":2,', '"seconds":"2",', r"races\[0\].timings\[0\].seconds can't be '2'"),
        ('"seconds":2,', '"seconds":-2,', "can't be -2"),
        ('"role":"peer",', "", "role"),
        ("\n]}", "", "line"),
    ],
)
def test_a_damaged_record_is_named(made_up_record, tmp_path, old, new, message):
    (tmp_path / "r.json").write_text(records.to_json(made_up_record((1, 2))).replace(old, new))
    with pytest.raises(ValueError, match=f"r.json is not a benchmark record.*{message}"):
        records.read(tmp_path / "r.json")


def test_kernel_names_keep_their_template_arguments():
    signature = "void a::(anonymous namespace)::gemm<128, (b::Major)1, f(int)::{lambda()#1}>(float*, int)"
    assert short_name(signature) == "gemm<128, 1, f(int)::{lambda()#1}>"
