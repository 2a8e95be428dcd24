"""What the command line asks of a run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    out: Path  # the JSON of the results
    peers: list[str] | None  # None for each row's usual ones
    baseline: str | None  # a commit
    baseline_rows: list[str]  # the rows in which it is measured
    scale: float
    seconds: float
    rounds: int
