"""The record of what has passed on a GPU. An entry counts for as long as its digest is the current one."""

import json
from pathlib import Path

from opsmith._runtime.files import write_bytes


class Verified:
    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        self._entries = {entry["name"]: entry for entry in map(json.loads, lines)}

    def has_passed(self, name: str, digest: str, stage: str) -> bool:
        entry = self._entries.get(name)
        return entry is not None and entry["digest"] == digest and stage in entry["passed"]

    def set(self, name: str, digest: str, stage: str, device: str, *, passed: bool) -> None:
        """Saves at once, so that a sweep that is cut short keeps what it found."""
        entry = self._entries.get(name, {})
        stages = set(entry["passed"]) if entry.get("digest") == digest else set()
        stages = stages | {stage} if passed else stages - {stage}
        self._entries[name] = {"name": name, "digest": digest, "device": device, "passed": sorted(stages)}
        lines = (json.dumps(entry) + "\n" for _, entry in sorted(self._entries.items()))
        write_bytes(self._path, "".join(lines).encode())
