"""The first step: from a batch's bytes to its decoded samples."""

from typing import Any, TypeAlias

from shardmix.errors import ConfigError, DataError
from shardmix.mixture.mixture import Mixture
from shardmix.process.decoders import DecodeContext, decoder_for
from shardmix.read.reader import RawBatch
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

Sample: TypeAlias = dict[str, Any]  # by the fields' names in the batch, with __key__, __url__ and __subset__


class Decoding:
    """Decodes each sample by the settings of its subset."""

    def __init__(self, mixture: Mixture) -> None:
        self._settings = mixture.settings
        own = [subset.sample_settings for subset in mixture.subsets]
        self._decode = [subset.decode or () for subset in own]
        self._named_fields = [list(subset.fields or ()) for subset in own]  # these are None where a sample lacks them
        self._resize = [subset.resize for subset in mixture.subsets]

    def samples(self, raw: RawBatch) -> list[Sample]:
        """A sample for each row. Those that cannot be decoded are added to the batch's failures."""
        samples = []
        for row, subset in enumerate(raw.subset.tolist()):
            sample = {"__key__": raw.keys[row], "__url__": raw.urls[row], "__subset__": raw.names[row]}
            sample |= dict.fromkeys(self._named_fields[subset])
            samples.append(sample)
            size = raw.scale.size if raw.scale else self._resize[subset]
            context = DecodeContext(size, self._settings.exact_resize, self._settings.limits)
            for column, values in raw.columns.items():
                if values[row] is None or row in raw.failures:
                    continue
                decoder = decoder_for(column, self._decode[subset], size is not None)
                try:
                    sample[column.name] = decoder(values[row], context) if decoder else values[row]
                except Exception as error:  # decoders raise all kinds
                    kind = ConfigError if isinstance(error, ConfigError) else DataError
                    problem = f"cannot decode {printable(column.field)!r}: {describe_error(error)}"
                    raw.failures[row] = kind(f"{describe_sample(sample)}: {problem}")
        return samples

    def undecoded(self, raw: RawBatch) -> dict[str, list[Any]]:
        """The same values by field, for a batch that stays bytes. No dict is made for each sample then."""
        columns = {"__key__": raw.keys, "__url__": raw.urls, "__subset__": raw.names}
        for column, values in raw.columns.items():
            if column.name in columns:  # some rows have it from another field
                values = [known if new is None else new for known, new in zip(columns[column.name], values)]
            columns[column.name] = values
        for subset in set(raw.subset.tolist()):
            for name in self._named_fields[subset]:
                if name not in columns:
                    columns[name] = [None] * len(raw.keys)
        return columns


def describe_sample(sample: Sample) -> str:
    """How messages name a sample."""
    subset, key = printable(sample["__subset__"]), printable(sample["__key__"])
    return f"subset {subset!r}, shard {redact_url(sample['__url__'])}, sample {key!r}"
