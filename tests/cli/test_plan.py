import json
from collections import Counter

import pytest
from PIL import Image

import shardmix
from shardmix.cli.plan import command
from tests.support.data import cli_json, flat, shardmix_cli, tar_bytes, write_config
from tests.support.resume import global_epoch, loaders

pytestmark = pytest.mark.filterwarnings("ignore:stop. down")


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": "up_down"}, {"stop": "down"}, {"stop": "once"}, {"stop": "total", "repeats": 2},
        {"batching": "per_subset"}, {"batching": "per_subset", "stop": "once"},
        {"stop": {"steps": 20}, "schedule": [{"step": 5, "weights": {"one": 0}}]},
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("world", [1, 2])
def test_the_plan_is_what_is_delivered(subsets, settings, world):
    ranks = loaders(subsets, world, batch_size=4, **settings)
    plan, epoch = ranks[0].dataset.plan(), global_epoch(ranks)
    rows = [row for b in epoch for row in zip(b["__subset__"], b["__key__"], b.get("__pad__", [False] * 4))]
    delivered, distinct = (
        Counter(name for name, _, pad in rows if not pad),
        Counter(r[0] for r in {r[:2] for r in rows}),
    )
    assert plan["steps_per_rank"] == len(epoch) / world
    for row in plan["subsets"]:
        assert row["samples_per_epoch"] == delivered[row["name"]]
        assert row["coverage"] == distinct[row["name"]] / row["size"]
        assert row["repeats"] == delivered[row["name"]] / row["size"]


def test_the_chance_of_running_out_first(subsets):
    tiny = subsets["tiny"]["shards"]
    plan = shardmix.Mixer({"a": {"shards": tiny, "weight": 3}, "b": tiny}).plan()
    # Whichever is drawn a fourth time first: P(Binomial(7, 3/4) >= 4) = 0.929.
    assert [row["runs_out_first"] for row in plan["subsets"]] == pytest.approx([0.929, 0.071], abs=0.02)


@pytest.mark.quick
def test_it_reads_as_text_html_and_json_with_cures_for_its_warnings(subsets, tmp_path):
    named = {"<b>\x1b": subsets["tiny"], "big": subsets["big"] | {"access": "sequential"}}
    config = write_config(tmp_path / "mix.json", subsets=named, batch_size=64, stop={"steps": 50}, buffer_bytes="4KiB")
    plan = shardmix.Mixer.from_config(config).plan(world_size=2, workers=3)
    assert cli_json("plan", config, "--world-size", 2, "--workers", 3) == json.loads(json.dumps(plan))
    text = " ".join(str(plan).split())
    for part in ("50 steps per rank", "lanes: 6", "lower the weight", "Raise buffer_bytes", "Read overhead"):
        assert part in text
    assert "\x1b" not in text
    assert "&lt;b&gt;" in plan._repr_html_()


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_a_step_is_traced_to_its_keys_in_any_epoch(subsets, tmp_path, capsys, access):
    mixed = {"big": subsets["big"] | {"access": access, "where": {"cls": 1}}, "one": subsets["one"]}
    config = write_config(tmp_path / "mix.json", subsets=mixed, batch_size=5, stop={"steps": 6})
    ranks = loaders(mixed, 2, 2, batch_size=5, stop={"steps": 6})
    stream = global_epoch(ranks) + global_epoch(ranks)
    for step in (0, 5, 8):
        command(config, 2, 2, step=step, as_json=True)
        samples = json.loads(capsys.readouterr().out)["samples"]
        assert [sample["key"] for sample in samples] == flat(stream[2 * step : 2 * step + 2])
        assert [(sample["rank"], sample["epoch"]) for sample in samples] == [
            (r, step // 6) for r in (0, 1) for _ in range(5)
        ]


def test_keys_are_printed_as_plain_text(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("\x1b[31m[bold]k.txt", b"")]))
    text = shardmix_cli("plan", write_config(tmp_path / "mix.json", subsets={"a": "a.tar"}), "--step", 0).stdout
    assert r"a.tar  \x1b[31m[bold]k" in text


def test_the_plot(subsets, tmp_path):
    many = {f"$x_{number}_$": subsets["tiny"]["shards"] for number in range(30)} | {"big": subsets["big"]["shards"]}
    schedule = [{"step": 5, "ramp": 9, "weights": {"big": 30}}]
    command(write_config(tmp_path / "mix.json", subsets=many, schedule=schedule), plot=str(tmp_path / "plan.png"))
    assert len(Image.open(tmp_path / "plan.png").getcolors(2**24)) > 50
    with pytest.raises(shardmix.ConfigError, match="cannot write"):
        command(str(tmp_path / "mix.json"), plot=str(tmp_path / "none/plan.png"))


def test_it_warns_of_unseen_data_and_refuses_a_misspelt_field(subsets, tmp_path):
    shards = {name: subsets[name]["shards"] for name in ("big", "tiny")}
    assert "little of 'big'" in str(shardmix.Mixer(shards, stop="down").plan())
    with pytest.raises(shardmix.ConfigError, match="asks for 'jpg'"):
        command(write_config(tmp_path / "mix.json", subsets=shards, fields=["jpg"]))


@pytest.mark.parametrize("settings", [{"stop": "up_down"}, {"batching": "per_subset"}], ids=str)
def test_the_rest_of_a_saved_run_is_what_it_delivers(subsets, settings, tmp_path, capsys):
    def shown(**options):
        command(write_config(tmp_path / "mix.json", subsets=subsets, **settings), as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    settings, path = settings | {"batch_size": 7}, tmp_path / "state.json"
    ranks = loaders(subsets, 2, **settings)
    for loader in ranks:
        loader.skip(1)
        loader.reweight({"big": 20, "tiny": 0})
    path.write_text(json.dumps(ranks[0].state_dict()), encoding="utf-8-sig")
    plan, traced, rest = shown(state=str(path)), shown(state=str(path), step=1), global_epoch(ranks)
    delivered = Counter(name for batch in rest for name in batch["__subset__"])
    assert (plan["steps_done"], plan["steps_per_rank"]) == (1, len(rest) / 2)
    assert Counter({row["name"]: row["samples_per_epoch"] for row in plan["subsets"]}) == delivered
    assert [sample["key"] for sample in traced["samples"]] == flat(rest[2:4])

    settings["batch_size"] = 5
    [adapted] = loaders(subsets, 1, **settings)
    adapted.load_state_dict(json.loads(path.read_bytes()), adapt=True)
    assert shown(state=str(path), adapt=True, world_size=1, workers=0)["samples_per_epoch"] == len(flat(adapted))


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"PK\x03\x04\xff", "json.dumps"), (b"{}", "not a state")]
)
def test_a_file_that_is_no_state_is_named(subsets, content, message, tmp_path):
    if content:
        (tmp_path / "last.pt").write_bytes(content)
    with pytest.raises(shardmix.StateError, match=f"last.pt: .*{message}"):
        command(write_config(tmp_path / "mix.json", subsets=subsets), state=str(tmp_path / "last.pt"))
