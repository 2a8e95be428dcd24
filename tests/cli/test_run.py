import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from shardmix.cli.run import command
from shardmix.cli.timed_run import bottleneck
from tests.support.data import image_bytes, shardmix_cli, write_config, write_subset
from tests.support.pictures import saved, shard_of

COMMANDS = ["demo", "index", "plan", "run", "check"]


def test_help_and_plan_do_not_import_torch(subsets, tmp_path):
    config = write_config(tmp_path / "mix.json", subsets=subsets)
    for arguments in (["--help"], *([name, "--help"] for name in COMMANDS), ["plan", config]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "shardmix", *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0
        assert "| torch" not in " ".join(done.stderr.split())
        assert "Example: shardmix" in done.stdout or "--help" not in arguments
        assert "--json" in done.stdout or arguments[0] == "--help" or "--help" not in arguments


@pytest.mark.parametrize("name", ["index", "plan", "check"])
def test_a_mistake_prints_one_message(tmp_path, name):
    done = shardmix_cli(name, write_config(tmp_path / "mix.json", subsets={"a": "a.tar"}, sede=1), status=1)
    assert done.stderr == f"Error: {tmp_path}/mix.json: unknown key 'sede'. Did you mean 'seed'?\n"


def test_run_reports_shares_and_where_the_time_went(subsets, tmp_path, capsys):
    config = write_config(tmp_path / "mix.json", subsets=subsets, batch_size=20, draws="even")
    command(config, workers=2, steps=50, as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["batches"], result["samples"], result["subsets"][2]["delivered_share"]) == (50, 1000, 0.05)
    assert all(seconds > 0 for seconds in result["seconds_spent"].values())
    command(config)
    assert "The limit is" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("workers", "elapsed", "spent", "expected"),
    [
        (0, 10, (7, 3, 0), "storage"),
        (4, 10, (5, 33, 1), "decoding"),
        (4, 10, (12, 3, 2), "hand-over"),  # the workers are mostly idle, so the main process holds them up
    ],
)
def test_the_limit_is_named(workers, elapsed, spent, expected):
    assert bottleneck(dict(zip(("storage", "decoding", "hand-over"), spent)), workers, elapsed) == expected


@pytest.mark.parametrize("settings", [{}, {"resize": 16, "decode": True}], ids=["bytes", "tensors"])
def test_the_preview_shows_pictures_and_text(subsets, tmp_path, settings):
    pictures = write_subset(tmp_path, "p", [9], lambda *_: {"png": image_bytes(9, 9, colour=(1, 222, 3))})
    config = write_config(tmp_path / "mix.json", subsets={"pictures": pictures, "texts": subsets["one"]}, batch_size=8,
                          draws="even", **settings)  # fmt: skip
    command(config, steps=3, preview=str(tmp_path / "sheet.png"))
    counts = {colour: count for count, colour in Image.open(tmp_path / "sheet.png").getcolors(2**24)}
    assert counts[1, 222, 3] == 3 * 2 * 126 * 126


def test_the_preview_shows_masks_and_depth_beside_their_image(tmp_path):
    halves = np.repeat([[0, 1]], 4, 0).repeat(2, 1)
    files = {"depth.png": saved((halves * 9000 + 300).astype(np.uint16)), "seg.png": saved(halves.astype(np.uint8))}
    shards = shard_of(tmp_path, [files | {"png": image_bytes(4, 4, colour=(1, 222, 3))}])
    kinds = {"depth.png": "depth", "png": "rgb", "seg.png": "mask"}
    command(
        write_config(tmp_path / "mix.json", subsets={"d": shards}, decode=kinds),
        steps=1,
        preview=str(tmp_path / "s.png"),
    )
    sheet = Image.open(tmp_path / "s.png")
    image, same, near, far, background, marked = (sheet.getpixel((40 + 64 * half, 100)) for half in range(6))
    assert (image, same, background) == ((1, 222, 3), (1, 222, 3), (0, 0, 0))
    assert sum(near) + 200 < sum(far)
    assert sum(marked) > 100


def test_run_compares_with_the_shares_of_the_epoch_that_it_is_given(tmp_path, capsys):
    subsets = {"a": write_subset(tmp_path, "a", [40]), "b": {"shards": write_subset(tmp_path, "b", [10]), "weight": 0}}
    schedule = [{"step": 4, "weights": {"a": 0, "b": 1}}]
    config = write_config(tmp_path / "mix.json", subsets=subsets, batch_size=10, stop={"steps": 4}, schedule=schedule)
    command(config, epoch=1, as_json=True)
    rows = json.loads(capsys.readouterr().out)["subsets"]
    assert [(row["asked_share"], row["delivered_share"]) for row in rows] == [(0, 0), (1, 1)]
