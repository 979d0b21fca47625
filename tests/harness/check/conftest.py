from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def wrong():
    """The folder of deliberately wrong kernels."""
    return Path(__file__).parent / "wrong"
