import pytest

import shardmix
from shardmix.config.settings import Settings
from shardmix.util.urls import redact_url
from tests.support.data import keys_of

pytestmark = pytest.mark.quick

NAN = float("nan")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 3}, "unknown key 'batchsize'. Did you mean 'batch_size'"),
        ({"batch_size": 0}, "batch_size: should be greater than or equal to 1, got 0"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"batch_size": True}, "batch_size"),
        ({"batching": "single"}, "batching: should be 'mixed', 'per_subset' or 'by_length', got 'single'"),
        ({"stop": "updown"}, "stop: unknown stop rule 'updown'. Did you mean 'up_down'"),
        ({"stop": "steps"}, "how many steps"),
        ({"stop": {"steps": 0}}, "stop.steps"),
        ({"stop": {"up_down": {"points": [[0.2, 0.1], [0.7, 0.9]]}}}, "y must fall"),
        ({"stop": {"up_down": {"points": [[0.2, 1], [0.7, 0.5]]}}}, "strictly between"),
        ({"stop": {"up_down": {"required_ratio": 1.1}}}, "required_ratio"),
        ({"stop": {"up_down": {"min_induced_ratio": 2}}}, "min_induced_ratio"),
        ({"buffer_bytes": "lots"}, "buffer_bytes: 'lots' is not a size"),
        ({"sync_ranks": True}, "sync_ranks needs batching: per_subset"),
        ({"repeats": 2, "stop": "once"}, "repeats cannot go with stop: once"),
        ({"repeats": 2, "truncate_repeats": True, "stop": "all_exhausted"}, "truncate_repeats cannot go"),
        ({"scales": {"base": 64, "min": 32, "max": 96}, "batching": "per_subset"}, "scales cannot go"),
        ({"scales": {"base": 64, "min": 96, "max": 32}}, "is above max"),
        ({"schedule": [{"step": 5, "weights": {"bog": 1}}]}, "weight for 'bog'.*Did you mean 'big'"),
        ({"schedule": [{"step": 5, "ramp": 9, "weights": {}}, {"step": 6, "weights": {}}]}, "must start after"),
        ({"transform": "os:nothing"}, "transform: cannot import 'os:nothing'"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size"),
        ({"rank": 1}, "together"),
        ({"decode": "ture"}, "decode names the field 'ture', but the samples have cls, txt"),
    ],
)
def test_a_wrong_setting_is_named(subsets, settings, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Mixer(subsets, **settings)


@pytest.mark.parametrize("weight", [-1, NAN, float("inf"), "-5%", "nan%", "much", True, "0,25"])
def test_a_wrong_weight_names_its_subset(weight):
    with pytest.raises(shardmix.ConfigError, match=r"subsets\.a\.weight"):
        shardmix.Mixer({"a": {"shards": "a.tar", "weight": weight}})
    with pytest.raises(shardmix.ConfigError, match="weight"):
        shardmix.Subset("a.tar", weight=weight)


def test_a_batch_size_per_subset_needs_per_subset_batching():
    with pytest.raises(shardmix.ConfigError, match=r"a\.batch_size needs batching: per_subset"):
        shardmix.Mixer({"a": shardmix.Subset("a.tar", batch_size=2)})


def test_the_order_of_subsets_does_not_matter(subsets):
    assert keys_of(shardmix.Mixer(subsets, 8)) == keys_of(shardmix.Mixer(dict(reversed(subsets.items())), 8))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://AKIA:hun/ter2@bucket/x.tar", "s3://bucket/x.tar"),
        ("http://h/my data/x.tar?sig=hunter2", "http://h/my data/x.tar"),
        ('pipe:AUTH="Bearer hunter2" get x.tar', "pipe:get ... x.tar"),
        ("pipe:curl 'http://h/x.tar.gz?sig=hunter2.target' | gunzip", "pipe:curl ... x.tar.gz"),
        ("az://c/x.tar?sig=hunter2", "az://c/x.tar"),
        ("https://hunter2@h:80/x.tar?hunter2", "https://h:80/x.tar"),
        ("http://h:80/me@work/x.tar", "http://h:80/me@work/x.tar"),
        ("s3://bucket/x-?.tar", "s3://bucket/x-?.tar"),
        ("pipe:TOKEN=hunter2 curl -H 'Authorization: hunter2' http://h/x-1.tar", "pipe:curl ... x-1.tar"),
    ],
)
def test_addresses_are_shown_without_secrets(url, expected):
    assert redact_url(url) == expected


def test_secrets_stay_out_of_reprs():
    assert "hunter2" not in repr(
        shardmix.Subset("https://me:hunter2@h/a.tar?sig=hunter2", storage_options={"secret": "hunter2"})
    )


def test_a_changed_copy_of_the_settings_does_not_answer_as_the_original():
    settings = Settings.model_validate({"subsets": {"a": {"shards": "a.tar"}}, "batch_size": 1, "fields": ["jpg"]})
    assert list(settings.for_samples_of("a").fields) == ["jpg"]
    assert list(settings.model_copy(update={"fields": {"txt": "txt"}}).for_samples_of("a").fields) == ["txt"]
    assert list(settings.for_samples_of("a").fields) == ["jpg"]


def test_finding_how_each_subset_stores_its_tokens_does_not_go_over_all_subsets_again(monkeypatch):
    subsets = {f"s{n}": f"{n}.bin" for n in range(20)}
    settings = Settings.model_validate({"subsets": subsets, "pack": {"length": 16, "tokenizer": "any"}})
    assert not settings.has_holdout
    monkeypatch.setattr(Settings, "holdout_of", None)
    changed = settings.with_format("s0", "megatron").with_stored_ids("s1", "ids")
    assert not changed.has_holdout
    assert [changed.pack_of(name).document_field for name in ("s0", "s1", "s2")] == ["input_ids", "ids", "text"]
    assert [settings.pack_of(name).document_field for name in ("s0", "s1")] == ["text", "text"]
