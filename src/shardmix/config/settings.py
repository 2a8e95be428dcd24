"""The settings of a whole mix.

`declared.py` has their keys, `subset_choices.py` tells what holds for each subset, and
`combinations.py` refuses what cannot work together.
"""

from typing import ClassVar, Self

from pydantic import model_validator

from shardmix.config.combinations import check_combinations, check_lengths_of
from shardmix.config.subset_choices import SubsetChoices
from shardmix.errors import ConfigError


class Settings(SubsetChoices):
    """A shardmix config."""

    is_held_out: ClassVar[bool] = False  # whether these are the settings of `Mixer.holdout`

    def with_format(self, name: str, shard_format: str) -> Self:
        """Return these settings with the `format` that a subset's files have turned out to have."""
        subset = self.subsets[name].model_copy(update={"format": shard_format})
        copied = self._copy_for_other_tokens(subsets=self.subsets | {name: subset})
        try:
            check_lengths_of(copied, name)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        return copied

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        check_combinations(self)
        return self
