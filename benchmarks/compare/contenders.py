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


MOSAIC_NEEDS = (
    "numpy<2.2",
    "brotli",
    "catalogue<3",
    "python-snappy<1",
    "transformers<5",
    "xxhash<4",
    "zstd<2",
)

CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(SUBJECT, "shardmix", prepares="index"),
        Contender(BASELINE, "webdataset"),
        Contender("litdata", "litdata", ("obstore", "tifffile"), ("litdata==0.2.76",), prepares="copy"),
        Contender("grain", "grain", ("grain==0.2.19",), prepares="copy"),
        Contender("datasets", "datasets", ("datasets==5.2.0",), default=False),
        Contender("energon", "megatron-energon", ("megatron-energon==7.4.1",), prepares="copy", default=False),
        Contender(
            "mosaic",
            "mosaicml-streaming",
            MOSAIC_NEEDS,
            ("mosaicml-streaming==0.13.0",),
            prepares="copy",
            default=False,
        ),
        Contender(CEILING, prepares="index"),
    )
}
PEERS = [name for name in CONTENDERS if name not in (SUBJECT, CEILING)]
