"""Keeps a sweep's finished rows, so that it goes on after an interruption if the code is the same."""

import hashlib
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

import msgspec

from benchmarks.zoo.rows import Row

_ROOT = Path(__file__).parents[2]


class Journal:
    """A file with a line for each row, named after the sources and the installed packages."""

    def __init__(self) -> None:
        digest = hashlib.sha256(repr(sorted((x.name, x.version) for x in distributions())).encode())
        for folder in (_ROOT / "fxshard", Path(__file__).parent):
            for file in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]):
                digest.update(file.read_bytes())
        self.path = _ROOT / "build/zoo" / f"{digest.hexdigest()[:16]}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()

    def rows(self) -> dict[str, Row]:
        found = {}
        for line in self.path.read_bytes().splitlines():
            with suppress(msgspec.DecodeError):  # an interruption may cut a line short
                row = msgspec.json.decode(line, type=Row)
                found[row.model_type] = row
        return found

    def add(self, row: Row) -> None:
        with self.path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(row))
