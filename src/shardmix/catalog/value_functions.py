"""The functions of the setting `values`, each with the decoder of its samples and a fingerprint."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from shardmix.config.settings import Settings
from shardmix.errors import ConfigError
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import digest
from shardmix.util.code_fingerprints import SaltedHashError, code_fingerprint
from shardmix.util.text import printable

# From a sample's fields as its shard stores them, to the sample that a function gets.
SampleMaker: TypeAlias = Callable[[Mapping[str, Any]], MutableMapping[str, Any]]


class SampleSource(Protocol):
    """Makes the samples that a subset's functions get. The decoders are in a higher layer."""

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        """Return which of a sample's stored fields are read."""

    def maker(self, shard_format: ShardFormat) -> SampleMaker:
        """Return a function that makes samples, for the use of one thread."""


# From the settings of a mix and the name of a subset.
SourceOfSamples: TypeAlias = Callable[[Settings, str], SampleSource]


class ValueFunction(NamedTuple):
    """One entry of a subset's `values`.

    Attributes:
        setting: What messages call it.
        function: The user's.
        samples: Makes its arguments.
        fingerprint: Covers its code, and the settings that its arguments depend on.
        is_tolerant: Whether a corrupt sample just has no value. That holds for `shardmix index`
            too, which tolerates nothing else, since most large sets of pictures have some.
    """

    setting: str
    function: Callable[..., Any]
    samples: SampleSource
    fingerprint: str
    is_tolerant: bool


def value_functions(
    settings: Settings, subsets: Iterable[str], source_of_samples: SourceOfSamples | None
) -> dict[str, dict[str, ValueFunction]]:
    """Return the functions of those of some subsets that have any, by their names.

    Gather their values at once, since a fingerprint covers variables that may change later.
    """
    known: dict[int, str] = {}  # many subsets may share a function that holds a large model

    def fingerprint(function: Callable[..., Any] | None) -> str:
        if id(function) not in known:
            known[id(function)] = _fingerprint_of(function)
        return known[id(function)]

    by_subset: dict[str, dict[str, ValueFunction]] = {}
    for name in subsets:
        subset = settings.subsets[name]
        if not subset.values:
            continue
        if source_of_samples is None:
            raise ConfigError(f"subset {printable(name)!r} has values, which only a Mixer gathers")
        samples = source_of_samples(settings, name)
        decoding = _decoding_of(settings, name, fingerprint)
        by_subset[name] = {
            value: ValueFunction(
                setting=f"subsets.{name}.values.{value}",
                function=function,
                samples=samples,
                fingerprint=digest(fingerprint(function), decoding),
                is_tolerant=settings.tolerant,
            )
            for value, function in subset.values.items()
        }
    return by_subset


def _fingerprint_of(function: Callable[..., Any] | None) -> str:
    try:
        return code_fingerprint(function)
    except SaltedHashError as error:
        raise ConfigError(
            f"values: {printable(error)} calls hash(), whose results differ between processes, so "
            "machines would plan other batches. Use zlib.crc32(text.encode()), or give all "
            "machines the same PYTHONHASHSEED"
        ) from None


def _decoding_of(settings: Settings, name: str, fingerprint: Callable[[Any], str]) -> object:
    """Describe all settings that change what a subset's functions get, alike in every process."""
    kinds = []
    for field, kind in (settings.for_samples_of(name).decode or {}).items():
        options = kind.model_dump(exclude={"function", "read"}, exclude_defaults=True)
        kinds.append((field, options, fingerprint(kind.function or kind.read)))
    fields = settings.listed_fields_of(name)
    joins = list(settings.subsets[name].join) if fields else []  # they tell what a pick means
    return fields, joins, kinds, settings.has_geometry(name), settings.exact_resize
