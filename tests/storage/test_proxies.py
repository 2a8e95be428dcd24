"""No client goes around a proxy, and each trusts the authorities that the environment names."""

import os

import pytest

import shardmix
from shardmix.storage.proxy import proxy_named_for
from tests.support.clouds import scripted
from tests.support.data import all_keys, everything, write_subset
from tests.support.server import Server, self_signed

KEYS = all_keys("a", 3)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    write_subset(tmp_path / "b", "a", [3])
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def source(kind, server):
    azure = f"AccountName=tests;AccountKey=ZHVtbXk=;BlobEndpoint={server.url}/tests"
    return {
        "http": (f"{server.url}/b/a-000.tar", {}),
        "aiohttp": (f"{server.url}/b/a-000.tar", {"client_kwargs": {}}),
        "chain": (f"simplecache::{server.url}/b/a-000.tar", {}),
        "s3": ("s3://b/a-000.tar", {"endpoint_url": server.url}),
        "gcs": ("gs://b/a-000.tar", {"endpoint_url": server.url, "token": "anon", "project": "tests"}),
        "azure": ("az://c/a-000.tar", {"connection_string": azure}),
        "hub": ("hf://datasets/org/data/a-000.tar", {"endpoint": server.url, "token": "secret"}),
        "ftp": (f"ftp://127.0.0.1:{server.server_port}/a-000.tar", {}),
    }[kind]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("10.0.0.0/8", "http://10.1.2.3:9000", True),
        ("10.0.0.0/8", "http://11.1.2.3", False),
        ("2.3", "http://10.1.2.3", False),
        ("fd00::/8, other", "https://[fd00::1]", True),
        ("::1", "http://[::1]:81", True),
        ("[::1]:81", "http://[::1]:82", False),
        ("other .Example.test", "https://data.example.test.", True),
        ("example.test", "https://anexample.test", False),
        ("example.test:443", "https://example.test", True),
        ("example.test:443", "http://example.test", False),
        ("*", "http://example.test", True),
    ],
)
def test_what_no_proxy_covers(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("all_proxy", "127.0.0.1:9")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (proxy_named_for(url) is None) == is_direct


@pytest.mark.parametrize(
    ("kind", "variable", "protocol"),
    [
        *((kind, "all_proxy", "socks5") for kind in ("http", "aiohttp", "chain", "s3", "gcs", "azure", "hub")),
        *((kind, "http_proxy", "https") for kind in ("http", "chain", "gcs", "azure")),
        *((kind, "all_proxy", "http") for kind in ("chain", "gcs", "azure", "ftp")),
    ],
)
def test_a_proxy_that_a_client_would_go_around_is_refused(server, monkeypatch, kind, variable, protocol):
    monkeypatch.setenv(variable, f"{protocol}://me:hush@127.0.0.1:{server.server_port}")
    shards, options = source(kind, server)
    with pytest.raises(shardmix.ConfigError, match=rf"{variable} .*no_proxy=\$no_proxy,127\.0\.0\.1") as error:
        everything(shards, storage_options=options)
    assert "hush" not in str(error.value)
    assert not server.connections


@pytest.mark.parametrize("kind", ["http", "aiohttp", "chain", "s3"])
def test_a_proxy_that_is_named_after_an_earlier_mix_counts_too(server, monkeypatch, kind):
    shards, options = source(kind, server)
    assert everything(shards, storage_options=options) == KEYS
    monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{server.server_port}")
    with pytest.raises(shardmix.ConfigError, match="all_proxy"):
        everything(shards, storage_options=options)


def test_aws_credentials_are_not_fetched_around_all_proxy(server, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("dummy")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/tests")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.url)
    monkeypatch.setenv("all_proxy", server.url)
    shards, options = source("s3", server)
    with pytest.raises(shardmix.ConfigError, match=r"fetches credentials\. Run export http_proxy=\$all_proxy"):
        everything(shards, storage_options=options)
    assert not server.connections


@pytest.mark.parametrize("kind", ["http", "aiohttp", "s3"])
@pytest.mark.parametrize("is_exempt", [False, True])
def test_all_proxy_is_used_except_for_a_network_in_no_proxy(server, tmp_path, monkeypatch, kind, is_exempt):
    def relay(handler):
        handler.path = handler.path.removeprefix(server.url)

    with scripted(relay)(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy" if is_exempt else "all_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.0/8" if is_exempt else "10.0.0.0/8")
        shards, options = source(kind, server)
        assert everything(shards, storage_options=options) == KEYS
    assert (bool(server.requests), bool(proxy.requests)) == (is_exempt, not is_exempt)


@pytest.mark.parametrize(("kind", "variable"), [("http", "CURL_CA_BUNDLE"), ("aiohttp", "REQUESTS_CA_BUNDLE")])
def test_the_authorities_of_curl_and_requests_are_trusted(tmp_path, monkeypatch, kind, variable):
    certificate = self_signed(tmp_path / "authority.pem")
    monkeypatch.setenv(variable, certificate)
    with Server(tmp_path, certificate).running() as server:
        shards, options = source(kind, server)
        assert everything(shards, storage_options=options) == KEYS
