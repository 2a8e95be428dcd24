"""The manual's code runs, its settings are valid, and its links lead somewhere."""

import re
import shlex

import pytest
import torch
from typer.main import get_command

import shardmix
from shardmix.cli import app, demo_data
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from shardmix.config.subset import SubsetSettings
from shardmix.config.text import parse
from tests.support.data import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    found = [(page, text) for page in pages for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]
    return [pytest.param(text, id=f"{page.stem}-{number}") for number, (page, text) in enumerate(found)]


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    demo_data.write(folder / "data")
    return folder


SECOND_SEGMENT = {"json": {"segments": [{"text": "first"}, {"text": "second"}]}, "__entry__": 1}

# What the examples leave in their variables, as their comments and the text around them say.
OUTCOMES = {
    "images": lambda images: images.dtype == torch.uint8 and images.shape[1:] == (3, 32, 32),
    "normalized": lambda floats: floats.dtype == torch.float32 and floats.shape == (8, 3, 32, 32),
    "labels": lambda labels: labels.dtype == torch.int64,
    "args": lambda args: (args.sampler_batch_size, args.sampler_repeats) == (4, 2),
    "merged": lambda merged: merged.results()["loss"] == 1 and len(set(merged.results()["key"])) == 4080,
    "image": lambda image: image.mode == "RGB",
    "steps_seen": lambda steps: steps == [5],
    "held_out": lambda mix: mix.plan()["stop"] == "once" and mix.plan()["samples_per_epoch"] == mix.plan()["held_out"],
    "bold": lambda mix: 0 < mix.plan()["subsets"][0]["size"] < 120,
    "talks": lambda talks: talks.settings.transform(SECOND_SEGMENT) == {"text": "second"},
    "changed": lambda loader: loader.state_dict()["next"] == 16,
    "remaining": lambda count: count == 4080 - 800,
    "counting": lambda loader: {given["tokens"] for given in loader.progress().values()} == {None},
    "resumed": lambda loader: loader.stats()["batches"] == 1 and loader.state_dict()["next"] == 1 + 4,
}


# The blocks of recipes.md are excerpts of examples/, and are run with those.
@pytest.mark.parametrize("code", blocks("python", [page for page in PAGES if page.stem != "recipes"]))
def test_python_runs(code, demo_folder, monkeypatch):
    monkeypatch.chdir(demo_folder)
    names = {}
    exec(code, names)
    expected = {name: holds for name, holds in OUTCOMES.items() if name in names}
    assert expected, "add what this example should leave behind to OUTCOMES"
    for name, holds in expected.items():
        assert holds(names[name]), name


@pytest.mark.parametrize("text", blocks("yaml"))
def test_settings_are_valid(text):
    config = parse(text.encode(), ".yaml")
    settings = checked(Settings, {"subsets": {"web": "a.tar"}} | config)
    taken = {Settings.model_fields[name].alias or name for name in settings.model_fields_set}
    assert taken == {"subsets", *config}  # a key without a value, as wrong indenting leaves, would take its default


@pytest.mark.parametrize("script", [block for block in blocks("sh") if "shardmix " in block.values[0]])
def test_commands_parse(script):
    lines = re.findall(r"shardmix ((?:demo|index|plan|run|check|used)\b.*)", script)
    assert len(lines) == sum("shardmix " in line.partition("#")[0] for line in script.splitlines())
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        context = get_command(app).commands[name].make_context(name, list(arguments))
        given = [key for key in context.params if context.get_parameter_source(key).name != "DEFAULT"]
        assert len(given) == (name != "demo") + sum(argument.startswith("--") for argument in arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.quick
def test_links(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading


def test_every_setting_and_public_name_is_in_the_manual():
    config, manual = (ROOT / "docs/config.md").read_text(), "".join(page.read_text() for page in PAGES)
    keys = [field.alias or name for model in (Settings, SubsetSettings) for name, field in model.model_fields.items()]
    assert [key for key in keys if f"`{key}`" not in config] == []
    assert [name for name in shardmix.__all__ if name not in manual or not getattr(shardmix, name)] == []
