import json

import pytest

FRAME = "Function : [bold]scale\x1bc(float*)\nMOV R1, c[0x0][0x28]\n"
FAULTY = FRAME + "IADD3 R1, R1, -0x10, RZ\nFADD R4, R4, R5\nSTL [R1], R4\n@P0 BRA 0x20\nEXIT\n"
MENDED = FRAME + "FADD R4, R4, R5\n@P0 BRA 0x10\nEXIT\n"


@pytest.fixture
def faulty(tmp_path):
    (path := tmp_path / "faulty.sass").write_text(FAULTY)
    return path


@pytest.fixture
def mended(tmp_path):
    (path := tmp_path / "mended.sass").write_text(MENDED)
    return path


def test_the_report_from_standard_input(cli):
    done = cli("inspect", "-", "--arch", "sm_86", stdin=FAULTY)
    text = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert "[bold]scale?c(float*)" in text
    for part in (
        "stack frame 16 bytes",
        "100% (48 of 48 warps)",
        "dead-local-store",
        "STL [R1], R4 (line 5)",
    ):
        assert part in text


def test_json(cli, faulty):
    data = json.loads(cli("inspect", faulty, "--json").stdout)
    assert (data["version"], data["target"]) == (1, str(faulty))
    (finding,) = data["kernels"][0]["findings"]
    assert (finding["kind"], finding["loop_depth"]) == ("dead-local-store", 1)


@pytest.mark.parametrize(
    ("kinds", "status"),
    [("dead-local-store", 1), ("generic-load,slow-division", 0), ("none", 0), ("spill", 2)],
)
def test_fail_on(cli, faulty, kinds, status):
    assert cli("inspect", faulty, "--fail-on", kinds).returncode == status


def test_diff_fails_only_on_new_findings(cli, faulty, mended):
    better = cli("inspect", "--diff", faulty, mended, "--json")
    (change,) = json.loads(better.stdout)["kernels"]
    assert better.returncode == 0
    assert (change["figures"]["stack_bytes"], change["hot_loop_mix"]) == ([16, 0], {"STL.32": [1, 0]})
    assert [finding["kind"] for finding in change["fixed_findings"]] == ["dead-local-store"]

    worse = cli("inspect", "--diff", mended, faulty)
    assert (worse.returncode, "new dead-local-store" in worse.stdout) == (1, True)
    same = cli("inspect", "--diff", faulty, faulty)
    assert (same.returncode, "1 of 1 kernel unchanged" in same.stdout) == (0, True)


def test_wrong_use_names_the_file_and_line(cli, faulty, mended):
    mended.write_text("EXIT\nint main() {\n")
    done = cli("inspect", "--diff", faulty, mended)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{mended}: line 2 is not SASS" in done.stderr
    assert cli("inspect").returncode == 2
