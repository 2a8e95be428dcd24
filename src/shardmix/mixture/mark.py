"""A run's place in its history (run_history/), which states and files of used samples hold."""

from typing import Annotated, NamedTuple

from pydantic import Field

_Step = Annotated[int, Field(ge=0, lt=2**51)]


class Mark(NamedTuple):
    """How far a run has come. Steps count from 0, one for each batch that the loop gets or skips.

    Attributes:
        span: The id of the span that the latest step was in, or None if no history has that step.
        delivered_until: The step after that one.
        step: The next step, which is a later one if some were skipped.
    """

    span: Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")] | None = None
    delivered_until: _Step = 0
    step: _Step = 0
