from pathlib import Path

import pytest

from opsmith._harness.bench.results import Race, Record, Timing

SPEC = """
from opsmith.spec import Case, Spec, tensor
spec = Spec(lambda x: -x, [Case(x=tensor(40, 50))])
"""


@pytest.fixture(scope="session")
def negate(tmp_path_factory):
    """Writes a version of negate.cpp, with its spec, and gives its path."""
    folder = tmp_path_factory.mktemp("negate")

    def write(name, old="", new=""):
        source = Path(__file__).with_name("negate.cpp").read_text()
        (folder / f"{name}.cpp").write_text(source.replace(old, new))
        (folder / f"{name}.py").write_text(SPEC)
        return folder / f"{name}.cpp"

    return write


@pytest.fixture
def made_up_record():
    """A record with a race for each (our seconds, the peer's seconds)."""

    def make(*times, control=0.005, name="case", device="A card"):
        races = [
            Race(
                name,
                f"{name} {index}",
                [
                    Timing("torch", "peer", seconds=peer, spread=0.01, launched=[name]),
                    Timing("tuned", "candidate", "ok" if ours else "refused", name, ours, spread=0.01),
                ],
                "cold",
                flops=1e9,
                bytes=1e6,
                peak_flops=8e14,
                floor_seconds=1.25e-6,
                control=control,
            )
            for index, (ours, peer) in enumerate(times)
        ]
        return Record({"device": device}, {"cache": "cold", "tune": False}, 3e12, races)

    return make
