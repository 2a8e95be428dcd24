"""Finds out whether a subset stores token ids, which the mix's tokenizer must then leave alone."""

from collections.abc import Callable, Mapping
from typing import Any

from shardmix.config.lengths import INPUT_IDS
from shardmix.config.settings import Settings
from shardmix.config.subset import choices_in
from shardmix.formats.base import is_list_of_integers


def field_of_stored_ids(
    settings: Settings, name: str, first_fields: Callable[[str | None], Mapping[str, Any]]
) -> str | None:
    """Return the field with a subset's ids, if the settings alone take the subset for text.

    The first sample decides. If it has both a text and ids, the text is tokenized, since nothing
    shows which tokenizer made the ids.

    Args:
        settings: Those of the mix.
        name: The subset's name.
        first_fields: Returns the first sample of a join, or of the subset itself for None. Its
            values may be placeholders.
    """
    pack = settings.token_pack_of(name)
    if pack is None or not pack.takes_text or pack.chat:
        return None
    field = pack.document_field
    listed = settings.listed_fields_of(name)
    for choice in choices_in(listed.get(field, field)):
        join, stored = settings.subsets[name].source_of(choice)
        sample = first_fields(join)
        if stored in sample:
            is_array_file = stored.rpartition(".")[2] == "npy"
            return field if is_array_file or is_list_of_integers(sample[stored]) else None
    if pack.field or listed:
        return None
    return INPUT_IDS if INPUT_IDS in first_fields(None) else None
