"""Who takes part, and what each one needs installed. A contender's code is the module of its name in ``loaders``."""

from dataclasses import dataclass
from typing import Literal

SUBJECT, BASELINE, CEILING = "shardmix", "webdataset", "pread"


@dataclass(frozen=True)
class Contender:
    name: str
    package: str | None = None  # the distribution whose version is reported
    install: tuple[str, ...] = ()  # with nothing to install, it runs in the development environment
    install_alone: tuple[str, ...] = ()  # without dependencies, because torchvision is one and would replace torch
    prepares: Literal["copy", "index"] | None = None  # what it needs written first. A copy replaces the tars
    default: bool = True


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(SUBJECT, "shardmix", prepares="index"),
        Contender(BASELINE, "webdataset"),
        Contender(CEILING, prepares="index"),
    )
}
PEERS = [name for name in CONTENDERS if name not in (SUBJECT, CEILING)]
