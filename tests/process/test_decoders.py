"""Which decoders may run."""

import pytest
from webdataset import autodecode

import shardmix
from shardmix.process import kinds
from tests.support.data import tar_bytes

pytestmark = pytest.mark.quick


def test_each_decoder_of_webdataset_is_listed_as_safe_or_as_a_pickle():
    assert sorted(autodecode.decoders) == sorted([*kinds.SAFE_EXTENSIONS, *kinds.PICKLE_EXTENSIONS])


def test_a_decoder_that_webdataset_gains_stays_unused(tmp_path, monkeypatch):
    monkeypatch.setitem(autodecode.decoders, "dill", lambda data: "loaded")
    (tmp_path / "a.tar").write_bytes(tar_bytes([("0.dill", b"code"), ("0.cls", b"7")]))
    [batch] = shardmix.Mixer({"a": tmp_path / "a.tar"}, decode=True, stop="once")
    assert (batch["dill"], batch["cls"].tolist()) == ([b"code"], [7])
    with pytest.raises(shardmix.ConfigError, match="no decoder goes with its extension"):
        shardmix.Mixer({"a": tmp_path / "a.tar"}, decode=["*", "dill"])
