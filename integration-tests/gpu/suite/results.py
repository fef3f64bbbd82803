"""The folder of results. Each is written as it comes, so a run that is killed loses none."""

import json
import threading
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from .machine import Kind, Machine

LONGEST_CELL = 300


class Outcome(Enum):
    PASSED = "passed"
    MEASURED = "measured"
    MET = "met"
    # What needs real numbers, or a real card's speed, in a rehearsal that has none.
    NOT_CHECKED = "no fault, not checked"
    # The machine lacks what the step is about.
    NOT_RUN = "not run"
    MISSED = "MISSED"
    FAILED = "FAILED"
    UNFINISHED = "UNFINISHED"


@dataclass(frozen=True)
class Row:
    section: str
    step: str
    outcome: Outcome
    seconds: float
    detail: str
    figures: dict[str, object] = field(default_factory=dict)


class Results:
    """Adds to `results.jsonl`, `table.md` and `log.txt`, and keeps what earlier runs left there."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.machine = folder.resolve(), machine
        self.rows: list[Row] = []
        self.lock = threading.RLock()
        table = folder / "table.md"
        self.earlier_tables = table.read_text() + "\n" if table.exists() else ""
        print(self.heading(), flush=True)
        self.log(self.heading())

    def add(self, row: Row) -> None:
        line = vars(row) | {"outcome": row.outcome.value, "ran": self.machine.kind.value}
        with self.lock:
            self.rows.append(row)
            self.append("results.jsonl", json.dumps(line | {"machine": self.machine.describe()}))
            self.save_table(is_whole=False)
            detail = f": {row.detail}" if row.detail else ""
            print(f"{self.label(row.outcome):22} {row.section}, {row.step}{detail}", flush=True)

    def log(self, text: str) -> None:
        self.append("log.txt", text)

    def append(self, name: str, text: str) -> None:
        with self.lock, (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def save_table(self, is_whole: bool) -> None:
        text = f"{self.earlier_tables}{self.table(is_whole)}\n"
        (self.folder / "table.md").write_text(text, encoding="utf-8")

    def heading(self) -> str:
        if self.machine.kind is Kind.CARD:
            return self.machine.describe()
        return (
            f"REHEARSAL {self.machine.kind.value}, which says nothing of a card's numbers or speed."
            f"\n{self.machine.describe()}"
        )

    def label(self, outcome: Outcome) -> str:
        if self.machine.kind is not Kind.CARD and outcome in (Outcome.PASSED, Outcome.MEASURED):
            return f"{outcome.value} {self.machine.kind.value}"
        return outcome.value

    def table(self, is_whole: bool) -> str:
        lines = [self.heading(), "", "| Section | Step | Result | Seconds | Detail |"]
        lines.append("|---" * 5 + "|")
        for row in self.rows:
            detail = " ".join(row.detail.replace("|", "/").split())[:LONGEST_CELL]
            cells = [row.section, row.step, self.label(row.outcome), f"{row.seconds:.0f}", detail]
            lines.append(f"| {' | '.join(cells)} |")
        counts = Counter(row.outcome for row in self.rows)
        total = "; ".join(f"{counts[kind]} {self.label(kind)}" for kind in Outcome if counts[kind])
        start = "In all" if self.machine.kind is Kind.CARD else "In this REHEARSAL"
        return "\n".join([*lines, "", f"{start if is_whole else 'Before the end'}: {total}."])

    def exit_status(self) -> int:
        outcomes = {row.outcome for row in self.rows}
        if outcomes & {Outcome.FAILED, Outcome.UNFINISHED}:
            return 1
        return 3 if Outcome.MISSED in outcomes else 0
