"""Markdown tables, and the ratios that have a goal."""

import json
import os
from collections.abc import Iterable
from typing import NamedTuple

GOALS_FILE = "BENCH_GOALS_FILE"  # A variable, by which run.py collects the goals.


class Goal(NamedTuple):
    """A ratio, which should be at least `bound`, or with `is_ceiling`, at most that."""

    name: str
    ratio: float
    bound: float
    is_ceiling: bool = False

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.bound if self.is_ceiling else self.ratio >= self.bound

    def record(self) -> None:
        if path := os.environ.get(GOALS_FILE):
            with open(path, "a") as file:
                print(json.dumps(self), file=file)


def heading(*columns: str, words: int = 1) -> None:
    """Start a table. The first columns hold `words`, and the rest numbers."""
    print()
    row(*columns)
    print("|" + "---|" * words + "--:|" * (len(columns) - words))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(_text, cells))} |", flush=True)


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}"


def ms(seconds: Iterable[float]) -> list[float]:
    return [1e3 * each for each in seconds]
