"""Prints what pyproject.toml needs to build, run and test, one requirement a line."""

import tomllib
from pathlib import Path

config = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
groups = (
    config["build-system"]["requires"],
    config["project"]["dependencies"],
    config["dependency-groups"]["dev"],
)
print("\n".join(requirement for group in groups for requirement in group))
