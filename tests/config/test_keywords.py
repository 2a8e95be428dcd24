"""Mixer, Subset and Loader show each keyword, with its type and meaning, to editors and in help()."""

import inspect
import pydoc
import re
import textwrap
from typing import Literal, get_args, get_origin

import pytest
from pydantic import TypeAdapter
from torch.utils.data import DataLoader

from shardmix import ConfigError, Loader, Mixer, Subset
from shardmix.config.settings import Settings
from shardmix.config.subset import SubsetSettings
from shardmix.torch.loader import MIXER_KEYWORDS

pytestmark = pytest.mark.quick

MODELS = {Mixer: Settings, Subset: SubsetSettings}
NOT_SETTINGS = {
    "rank": "This process's rank. By default that of torch.distributed, or else of torchrun's variables.",
    "world_size": "The number of ranks. Pass it together with rank, or pass neither.",
    "mesh": "A DeviceMesh, whose data-parallel dimensions then give the rank and the world size.",
}


def keywords_of(cls):
    return {name: each for name, each in inspect.signature(cls).parameters.items() if each.kind != each.VAR_KEYWORD}


def fields_of(cls):
    return {field.alias or name: field for name, field in MODELS[cls].model_fields.items()}


def args_section(cls):
    """The text that the docstring must have under `Args:`."""
    meanings = NOT_SETTINGS | {name: field.description for name, field in fields_of(cls).items()}
    entries = [f"{name}: {' '.join(meanings[name].split())}" for name in keywords_of(cls)]
    indents = {"initial_indent": " " * 8, "subsequent_indent": " " * 12}
    return "\n".join(textwrap.fill(entry, 100, break_on_hyphens=False, **indents) for entry in entries)


def choices_in(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return set().union(*map(choices_in, get_args(annotation)))


@pytest.mark.parametrize("cls", MODELS)
def test_each_setting_is_a_keyword_with_the_same_default_and_choices(cls):
    keywords, fields = keywords_of(cls), fields_of(cls)
    assert keywords.keys() - NOT_SETTINGS.keys() == fields.keys()
    for name, field in fields.items():
        keyword = keywords[name]
        assert choices_in(keyword.annotation) >= choices_in(field.annotation), name
        if keyword.default not in (None, keyword.empty):
            assert TypeAdapter(field.rebuild_annotation()).validate_python(keyword.default) == field.default, name


@pytest.mark.parametrize("cls", MODELS)
def test_each_keyword_has_the_meaning_that_its_setting_has(cls):
    assert [name for name, field in fields_of(cls).items() if not field.description] == []
    written, expected = cls.__doc__.partition("Args:")[2], args_section(cls)
    assert written.split() == expected.split(), f"write this under Args in {cls.__name__}'s docstring:\n{expected}"


def test_each_keyword_of_dataloader_is_taken_or_belongs_to_the_mix():
    assert keywords_of(DataLoader).keys() <= keywords_of(Loader).keys() | MIXER_KEYWORDS.keys()


@pytest.mark.parametrize("cls", [Mixer, Subset, Loader])
def test_help_gives_each_keyword_a_type_and_a_meaning(cls):
    shown = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    for name, keyword in keywords_of(cls).items():
        assert keyword.annotation is not keyword.empty, name
        entry = re.search(rf"^ +({name}: \w+ .+)", cls.__doc__.partition("Args:")[2], re.MULTILINE)
        assert entry and entry[1] in shown, name


def test_a_misspelled_keyword_is_refused_with_the_right_one(subsets):
    with pytest.raises(ConfigError, match="Did you mean 'weight'"):
        Subset("a.tar", wieght=1)
    with pytest.raises(ConfigError, match="Did you mean 'num_workers'"):
        Loader(Mixer(subsets), num_worker=1)
