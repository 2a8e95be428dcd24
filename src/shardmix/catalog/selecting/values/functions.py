"""The values that the user's functions compute from decoded samples."""

import math
import numbers
import traceback
from collections.abc import Mapping, MutableMapping, Sequence
from decimal import Decimal
from typing import Any

from shardmix.catalog.selecting.values.arrays import Values
from shardmix.catalog.selecting.values.base import FieldBlock, SampleValue
from shardmix.catalog.selecting.values.stored import KEY, KeyColumn
from shardmix.catalog.value_functions import ValueFunction
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.formats.base import ShardFormat
from shardmix.storage.storage import digest
from shardmix.util.text import describe_error, first_few, printable

_CHECKED_SAMPLES = 8  # at the start of each shard, on which a function is called a second time
_ROUNDING = 1e-4  # Parallel sums may differ by so much from call to call.


class FunctionName(SampleValue):
    """Stands for a function in a subset's `values`, until its shard is known.

    `measure_shard` replaces it with that shard's `FunctionValue`.
    """

    def __init__(self, name: str) -> None:
        super().__init__(f"__values__={name}", name)

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        raise TypeError(f"the value {self.name} must be bound to a shard")

    def compute(self, block: FieldBlock) -> Values:
        raise TypeError(f"the value {self.name} must be bound to a shard")


class FunctionValue(SampleValue):
    """What a function returns for the samples of one shard.

    A sample has some things that its shard does not store, so the cache key covers those too.

    Args:
        function: An entry of the subset's `values`.
        key: The subset's setting `key`.
        key_prefix: What stands before a row's number in its key, or None if keys are stored.
        partition: The columns that the names of the shard's folders give.
    """

    is_costly = True
    looks_into_files = True
    reads_files_itself = True

    def __init__(
        self,
        function: ValueFunction,
        key: str | None,
        key_prefix: str | None,
        partition: Mapping[str, Any],
    ) -> None:
        cache_key = f"__function__={digest(function.fingerprint, key, key_prefix, partition)}"
        super().__init__(
            f"{cache_key} tolerant" if function.is_tolerant else cache_key, function.setting
        )
        if function.is_tolerant:  # where nothing was corrupt, the results are the same
            self.other_cache_key = cache_key
        self._function = function
        self._key_column = KeyColumn(key) if key else None
        self._key_prefix = key_prefix
        self._partition = partition

    def fields(self, stored: Sequence[str], shard_format: ShardFormat) -> list[str]:
        """The picked fields include that of the key."""
        return self._function.samples.fields(stored, shard_format)

    def compute(self, block: FieldBlock) -> Values:
        make_sample = self._function.samples.maker(block.format)
        fields = self.fields(block.fields, block.format)
        columns = {field: block.with_files.values(field) for field in fields}
        results = []
        for position, key in enumerate(self._keys(block)):
            stored = {field: contents[position] for field, contents in columns.items()}
            for field, value in self._partition.items():
                if stored.get(field) is None:
                    stored[field] = value
            results.append(self._result(make_sample(stored), key))
            if block.indexes[position] < _CHECKED_SAMPLES:
                self._refuse_chance(results[-1], self._result(make_sample(stored), key), key)
        if self._function.is_tolerant:
            results = [None if isinstance(result, DataError) else result for result in results]
        return Values(results)

    def _keys(self, block: FieldBlock) -> list[Any]:
        if self._key_prefix is not None:
            return [f"{self._key_prefix}{index}" for index in block.indexes]
        if self._key_column is None:
            return block.columns.keys() or []
        of_folder = self._key_column.of_sample(self._partition, block.format, block.limits)
        keys = self._key_column.compute(block).with_default(of_folder).to_list()
        return [DataError("it has no key") if key is None else key for key in keys]

    def _result(self, sample: MutableMapping[str, Any], key: str | DataError) -> Any:
        """Call the function. Only a corrupt sample is left to `on_error`, and no mistake in it."""
        if isinstance(key, DataError):
            return key
        sample[KEY] = key
        try:
            result = self._function.function(sample)
        except DataError as error:
            return DataError(str(error))
        except ConfigError as error:
            raise ConfigError(f"{self._describe(key)}: {error}") from None
        except (Exception, SystemExit) as error:  # the latter would end the run without a word
            problem = f"the function raised {describe_error(error)}{_place_of(error)}"
            if isinstance(error, KeyError):
                problem += f". The sample has {first_few(sample, 20)}"
            raise ShardmixError(f"{self._describe(key)}: {problem}") from error
        try:
            return _plain(result)
        except TypeError:
            raise ConfigError(
                f"{self._describe(key)}: the function returned {_describe_type(result)}, and must "
                "return a number, a text or a boolean"
            ) from None

    def _refuse_chance(self, first: Any, second: Any, key: str) -> None:
        """Refuse two results for one sample, since each machine would then plan other batches."""
        if isinstance(first, DataError) or first == second:
            return
        are_floats = isinstance(first, float) and isinstance(second, float)
        if are_floats and math.isclose(first, second, rel_tol=_ROUNDING):
            return
        raise ConfigError(
            f"{self._describe(key)}: the function returned {printable(first)} and then "
            f"{printable(second)}, and must always return the same. In place of random numbers, "
            "use a digest of __key__"
        )

    def _describe(self, key: str) -> str:
        return f"sample {printable(key)!r}, {printable(self.name)}"


def _plain(result: Any) -> bool | int | float | str | None:
    """Return a result as the type that is stored, with None for NaN, or raise TypeError."""
    if getattr(result, "ndim", None) == 0:  # a scalar of NumPy's or torch's
        result = result.item()
    if isinstance(result, bool):
        return result
    if isinstance(result, str):
        return str.__str__(result)  # the text of an enum's member, and not its name
    if isinstance(result, numbers.Integral):
        return int(result)
    if isinstance(result, numbers.Real | Decimal):
        return float(result) if result == result else None
    raise TypeError


def _describe_type(result: Any) -> str:
    if result is None:
        return "None"
    shape = getattr(result, "shape", None)
    of_shape = f" of the shape {list(shape)}" if isinstance(shape, tuple) else ""
    return f"a {type(result).__name__}{of_shape}"


def _place_of(error: BaseException) -> str:
    """Say which line of the user's function failed, since a traceback stays in its process."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    in_its_file = [frame for frame in frames if frame.filename == frames[0].filename]
    if not in_its_file:
        return ""
    return f" ({printable(in_its_file[-1].filename)}, line {in_its_file[-1].lineno})"
