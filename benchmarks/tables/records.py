"""The results file: a line of JSON for each dataset, finished trial and finished run.

It is only appended to, so several commands may share it, and `cat` joins the files of several machines.

A record does not know the code that made it, so after changing a method, delete its lines. Records of another dataset
are refused, and those made with other train.*, select.* or backbone.* options are kept but not shown.
"""

import json
import os
from pathlib import Path
from typing import Any

from distrib.commands.printing import say
from distrib.errors import UserError

FORMAT = 1
Record = dict[str, Any]
# What a record is the answer to. The rest of it is the answer, and where it was computed.
_IDENTITIES = {
    "dataset": ("data",),
    "trial": ("data", "method", "backbone", "budget", "changes", "number"),
    "run": ("data", "method", "backbone", "budget", "values", "seed"),
}
_START = '{"format": '


def key_of(record: Record) -> str:
    return json.dumps([record["kind"], *(record[name] for name in _IDENTITIES[record["kind"]])], sort_keys=True)


class Records:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._by_key: dict[str, Record] = {}
        self._fingerprints: dict[str, str] = {}
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
        for number, line in enumerate(lines, 1):
            if not (line.startswith(_START) or _START.startswith(line)):
                raise UserError(f"{path} is not a results file: line {number} is no record; choose another results=")
            try:
                record = json.loads(line) if line else None
            except ValueError:
                say(f"Line {number} of {path} was cut short, and is ignored.")
            else:
                if record:
                    self._index(record)

    def find(self, question: Record) -> Record | None:
        return self._by_key.get(key_of(question))

    def add(self, record: Record) -> None:
        record = {"format": FORMAT} | record
        self._index(record)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "ab+", buffering=0) as file:
            # A writer that was killed may have left its line open.
            size = file.seek(0, os.SEEK_END)
            is_open = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(("\n" * is_open + json.dumps(record, allow_nan=False) + "\n").encode())

    def check_fingerprint(self, data: str, fingerprint: str) -> None:
        if (known := self._fingerprints.setdefault(data, fingerprint)) != fingerprint:
            raise UserError(
                f"{self.path} has records of {data} with the fingerprint {known[:12]}, and cannot be compared with "
                f"a {data} of {fingerprint[:12]}; use the same data, or another out= or results="
            )

    def budgets(self, data: str) -> list[dict[str, Any]]:
        found = {}
        for record in self._by_key.values():
            if record["data"] == data and "budget" in record:
                found[json.dumps(record["budget"], sort_keys=True)] = record["budget"]
        return list(found.values())

    def _index(self, record: Record) -> None:
        if record["format"] > FORMAT:
            raise UserError(f"{self.path} has records of format {record['format']}; upgrade popshift to read it")
        self.check_fingerprint(record["data"], record["fingerprint"])
        # Where two machines did the same work the first answer stands, whichever is better.
        self._by_key.setdefault(key_of(record), record)
