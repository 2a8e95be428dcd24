"""Who takes part, and what each one needs installed. A contender's code is its module in ``loaders``."""

from dataclasses import dataclass
from typing import Literal

SUBJECT, WEBDATASET, CEILING = "shardmix", "webdataset", "pread"
BASELINE = "baseline"  # shardmix at another git revision
OURS = (SUBJECT, BASELINE)


@dataclass(frozen=True)
class Contender:
    name: str
    package: str | None = None  # the distribution whose version is reported
    install: tuple[str, ...] = ()  # with nothing to install, it runs in the development environment
    install_alone: tuple[str, ...] = ()  # without dependencies, because torchvision is one and would replace torch
    prepares: Literal["copy", "index"] | None = None  # what it needs written first. A copy replaces the tars
    default: bool = True  # in the small rows

    @property
    def module(self) -> str:
        return SUBJECT if self.name == BASELINE else self.name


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
        Contender(BASELINE, prepares="index"),
        Contender(WEBDATASET, "webdataset"),
        Contender("litdata", "litdata", ("obstore", "tifffile", "polars"), ("litdata==0.2.78",), prepares="copy"),
        Contender("grain", "grain", ("grain==0.2.19",), prepares="copy"),
        Contender("dali", "nvidia-dali-cuda130", ("nvidia-dali-cuda130==2.4.0",), prepares="index"),
        Contender("spdl", "spdl", ("spdl==0.8.0",)),
        Contender("datasets", "datasets", default=False),
        Contender("zephon", "zephon", ("zephon==0.2.0",), default=False),
        Contender("energon", "megatron-energon", ("megatron-energon==7.4.1",), prepares="copy", default=False),
        Contender(
            "mosaic",
            "mosaicml-streaming",
            MOSAIC_NEEDS,
            ("mosaicml-streaming==0.13.0",),
            prepares="copy",
            default=False,
        ),
        Contender(CEILING, install=("orjson",), prepares="index"),
    )
}
PEERS = [name for name in CONTENDERS if name not in (*OURS, CEILING)]
