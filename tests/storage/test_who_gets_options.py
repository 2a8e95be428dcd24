"""Headers and keys go only to the server that they were given for."""

import asyncio
import base64
import json
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import fsspec
import pytest

import shardmix
from shardmix.config.storage import StorageConfig
from shardmix.config.storage_options import StorageOptions
from shardmix.storage.fsspec_http import FsspecTransport
from shardmix.storage.storage import Storage
from tests.support.clouds import scripted
from tests.support.data import all_keys, everything, index, write_subset
from tests.support.server import Server

KEYS = all_keys("a", 3)
SECRET = {"headers": {"X-Key": "hush"}}
FOR_AIOHTTP = {"client_kwargs": {"headers": {"X-Key": "hush"}}, "cookies": {"c": "hush"}, "params": {"k": "hush"}}
LOGIN = base64.b64encode(b"me:hush").decode()
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    AUTH = aiohttp.BasicAuth("me", "hush")
EACH_KIND_OF_KEY = pytest.mark.parametrize(
    "options",
    [
        SECRET,
        {"cookies": {"c": "hush"}},
        {"params": {"k": "hush"}},
        {"auth": AUTH},
        {"client_kwargs": SECRET},
        {"client_kwargs": {"cookies": {"c": "hush"}}},
        {"client_kwargs": {"auth": AUTH}},
    ],
    ids=["headers", "cookies", "params", "auth", "session headers", "session cookies", "session auth"],
)


@pytest.fixture
def other(tmp_path):
    write_subset(tmp_path, "a", [3])
    with Server(tmp_path).running() as running:
        yield running


def got_secret(server):
    """Whether all of a server's requests had the secret. Otherwise none may have."""
    texts = [f"{request.query} {request.headers}" for request in server.requests]
    [answer] = {"hush" in text or LOGIN in text for text in texts}
    return answer


def needs_secret(request):
    return request.headers.get("x-key") != "hush" and 401


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shards", "url", "expected"),
    [
        ("https://host/a.tar", "https://me@HOST:443/other/b.tar", True),
        ("https://host/a.tar", "http://host/a.tar", False),
        ("https://host/a.tar", "https://host:8443/a.tar", False),
        ("https://host/a.tar", "https://host@other/a.tar", False),
        ("https://host/a.tar", "https://other?@host/a.tar", False),
        ("https://host/get?from=https://other/a.tar", "https://other/a.tar", False),
        ("https://host{1..3}/a-{0..9}.tar", "https://host2/a.tar", True),
        ("https://one/a.tar::https://two/b.tar", "https://one/index.json", True),
        ("https://[::1]:81/a.tar", "https://[::2]:81/a.tar", False),
        ("s3://bucket/a.tar", "s3a://another/index.json", True),
        ("s3://bucket/a.tar", "gs://bucket/a.tar", False),
        ("hf://datasets/org/data", "s3://bucket/a.tar", False),
        ("abfs://c@one.dfs.core.windows.net/a.tar", "abfs://c@two.dfs.core.windows.net/a.tar", False),
        ("sftp://one/a.tar", "sftp://two/a.tar", False),
        ("zip://a.tar::https://one/all.zip", "zip://a.tar::https://two/all.zip", False),
        ("pipe:curl https://host/a.tar", "https://host/a.tar", False),
    ],
)
def test_what_counts_as_the_same_server(shards, url, expected):
    assert StorageOptions.for_shards(SECRET, [shards]).are_for(url) == expected


def test_options_are_not_shared_between_protocols():
    with pytest.raises(shardmix.ConfigError, match=r"storage_options: .*both hf and s3"):
        shardmix.Subset(["hf://datasets/org/data/a.tar", "s3://bucket/b.tar"], storage_options={"token": "hush"})


@pytest.mark.parametrize("options", [SECRET, FOR_AIOHTTP], ids=["built-in", "aiohttp"])
@pytest.mark.parametrize("way", ["manifest", "nested manifest", "index", "join"])
def test_another_server_gets_none(server, other, tmp_path, options, way):
    (tmp_path / "list.json").write_text(json.dumps([f"{other.url}/a-000.tar"]))
    (tmp_path / "inner.json").write_text(json.dumps({"shardlist": ["a-000.tar"]}))
    nested = {"wids_version": 1, "datasets": [{"source_url": f"{other.url}/inner.json"}]}
    (tmp_path / "outer.json").write_text(json.dumps(nested))
    index(tmp_path / "a-000.tar", out=str(tmp_path / "index"))
    name, settings = {
        "manifest": ("list.json", {}),
        "nested manifest": ("outer.json", {}),
        "index": ("a-000.tar", {"index": f"{other.url}/index"}),
        "join": ("a-000.tar", {"join": {"more": f"{other.url}/a-000.tar"}}),
    }[way]
    assert everything(f"{server.url}/{name}", storage_options=options, **settings) == KEYS
    assert got_secret(server)
    assert not got_secret(other)


def test_headers_in_fsspecs_configuration_follow_the_same_rule(server, other, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", FOR_AIOHTTP | {"ssl": False})
    (tmp_path / "list.txt").write_text(f"{other.url}/a-000.tar")
    assert everything(f"{server.url}/list.txt") == KEYS
    assert got_secret(server)
    assert not got_secret(other)


def test_a_server_that_needs_them_refuses_when_the_mix_is_built(server, other, tmp_path):
    other.refuses = needs_secret
    (tmp_path / "list.json").write_text(json.dumps({"a-000.tar": 3, f"{other.url}/a-000.tar": 3}))
    with pytest.raises(shardmix.StorageError, match=r"HTTP 401.*got none of the storage_options"):
        shardmix.Mixer({"a": shardmix.Subset(f"{server.url}/list.json", storage_options=SECRET)}, 2)


def test_a_local_manifest_passes_them_to_its_one_server(server, other, tmp_path):
    server.refuses = needs_secret
    (tmp_path / "list.txt").write_text(f"{server.url}/a-000.tar")
    join = {"more": f"{other.url}/a-000.tar"}
    assert everything(tmp_path / "list.txt", storage_options=SECRET, join=join) == KEYS
    assert not got_secret(other)

    server.forget()
    (tmp_path / "list.txt").write_text(f"{server.url}/a-000.tar\n{other.url}/a-000.tar")
    with pytest.raises(shardmix.ConfigError, match=r"several servers.*storage_options"):
        everything(tmp_path / "list.txt", storage_options=SECRET)
    assert not server.requests


def test_a_local_manifest_does_not_let_a_remote_one_choose_the_server(server, other, tmp_path):
    (tmp_path / "inner.json").write_text(json.dumps({"shardlist": [f"{other.url}/a-000.tar"]}))
    nested = {"wids_version": 1, "datasets": [{"source_url": f"{server.url}/inner.json"}]}
    (tmp_path / "outer.json").write_text(json.dumps(nested))
    with pytest.raises(shardmix.ConfigError, match="several servers"):
        everything(tmp_path / "outer.json", storage_options=SECRET)
    assert not other.requests


def test_another_bucket_is_asked_at_the_same_endpoint(server, tmp_path):
    for bucket in ("one", "two"):
        write_subset(tmp_path / bucket, "a", [3])
    options = {"endpoint_url": server.url}
    assert everything("s3://one/a-000.tar", storage_options=options, join={"more": "s3://two/a-000.tar"}) == KEYS
    assert any(request.path == "/two/a-000.tar" for request in server.requests)


def test_the_options_of_local_shards_are_for_their_index(other, tmp_path):
    index(tmp_path / "a-000.tar", out=str(tmp_path / "index"))
    other.refuses = needs_secret
    assert everything(tmp_path / "a-000.tar", index=f"{other.url}/index", storage_options=SECRET) == KEYS


def test_out_gets_the_options_only_where_the_shards_are_local(server, other, tmp_path):
    for shards, expected in ((f"{server.url}/a-000.tar", False), (tmp_path / "a-000.tar", True)):
        other.forget()
        with pytest.raises(shardmix.StorageError, match="cannot be written"):
            index(shards, out=f"{other.url}/index", options=SECRET)
        assert got_secret(other) == expected


def test_a_redirect_keeps_the_headers_back_also_for_an_empty_file(server, other, tmp_path):
    """Its range is refused, which leads to a second request."""
    (tmp_path / "empty.tar").touch()
    server.redirects = lambda request: (302, other.url + request.path)
    storage = Storage(StorageOptions.for_shards(SECRET, [server.url]), StorageConfig())
    assert storage.read_range(f"{server.url}/empty.tar", 5, 10) == b""
    assert not got_secret(other)


def jar_for_all_servers():
    async def make():
        jar = aiohttp.CookieJar()
        jar.update_cookies({"c": "hush"})
        return jar

    return {"client_kwargs": {"cookie_jar": asyncio.run(make())}}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
class TestRedirectsThroughFsspec:
    @pytest.fixture
    def server(self, other, tmp_path):
        class Heads(other.RequestHandlerClass):
            def do_HEAD(self):
                self.reply(405)

        other.RequestHandlerClass = Heads
        with Server(tmp_path, handler=Heads).running() as server:
            server.redirects = lambda request: request.is_for_shard and (302, other.url + request.path)
            yield server

    def read_chain(self, server, options):
        options = {"http": options, "simplecache": {"cache_storage": str(server.root / "copies")}}
        return everything(f"simplecache::{server.url}/a-000.tar", storage_options=options)

    @EACH_KIND_OF_KEY
    @pytest.mark.parametrize("is_chain", [False, True], ids=["direct", "chain"])
    def test_no_key_goes_along(self, server, other, options, is_chain):
        if is_chain:
            assert self.read_chain(server, options) == KEYS
        else:
            assert everything(f"{server.url}/a-000.tar", storage_options=options) == KEYS
        assert got_secret(server)
        assert not got_secret(other)

    def test_a_cookie_jar_stays_behind(self, server, other):
        assert everything(f"{server.url}/a-000.tar", storage_options=jar_for_all_servers()) == KEYS
        assert got_secret(server)
        assert not got_secret(other)

    def test_a_chain_with_a_cookie_jar_is_refused(self, server, other):
        with pytest.raises(shardmix.ConfigError, match=r"cookie_jar .*as `headers`"):
            self.read_chain(server, jar_for_all_servers())
        assert not other.requests

    @pytest.mark.parametrize("passes_keywords", [False, True])
    def test_a_chain_with_a_session_of_the_users_own_is_refused(self, server, other, passes_keywords):
        async def get_client(**keywords):
            return aiohttp.ClientSession(cookies={"c": "hush"}, **(keywords if passes_keywords else {}))

        with pytest.raises(shardmix.ConfigError, match="get_client"):
            self.read_chain(server, {"get_client": get_client})
        assert not other.requests

    def test_fsspecs_configuration_stays_out_of_a_chain_to_another_server(self, server, other, monkeypatch):
        monkeypatch.setitem(fsspec.config.conf, "http", FOR_AIOHTTP | SECRET)
        storage = Storage(StorageOptions.for_shards({}, [server.url]), StorageConfig())
        assert storage.read_range(f"simplecache::{other.url}/a-000.tar", 0, 5)
        assert not got_secret(other)

    @EACH_KIND_OF_KEY
    def test_the_other_servers_refusal_says_why_and_shows_no_key(self, server, other, options):
        other.refuses = needs_secret
        with pytest.raises(shardmix.StorageError, match=r"HTTP 401.*after a redirect") as caught:
            everything(f"{server.url}/a-000.tar", storage_options=options)
        assert "hush" not in str(caught.value)


@pytest.mark.parametrize("way", ["list.txt", "a-000.tar"], ids=["manifest", "redirect"])
def test_a_session_of_the_users_own_never_reaches_another_server(server, other, tmp_path, way):
    async def get_client(**keywords):
        return aiohttp.ClientSession(**SECRET, **keywords)

    (tmp_path / "list.txt").write_text(f"{other.url}/a-000.tar")
    server.redirects = lambda request: request.is_for_shard and (302, other.url + request.path)
    with pytest.raises(shardmix.ConfigError, match="get_client"):
        everything(f"{server.url}/{way}", storage_options={"get_client": get_client})
    assert not other.requests


@pytest.mark.parametrize("keys", [{}, SECRET, FOR_AIOHTTP], ids=["none", "headers", "session"])
def test_a_plain_session_of_the_users_own_follows_a_redirect(server, other, keys):
    async def get_client(**keywords):
        return aiohttp.ClientSession(**keywords)

    server.redirects = lambda request: request.is_for_shard and (302, other.url + "/a-000.tar")
    assert everything(f"{server.url}/a-000.tar", storage_options=keys | {"get_client": get_client}) == KEYS
    assert got_secret(server) == bool(keys)
    assert other.requests and not got_secret(other)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("option", ["auth", "cookies", "middlewares", "trace_configs", "request_class", "subclass"])
def test_a_session_that_could_add_keys_follows_no_redirect(server, other, option):
    async def middleware(request, handler):
        return await handler(request)

    async def get_client(**keywords):
        if option == "subclass":
            return type("Session", (aiohttp.ClientSession,), {})(**keywords)
        values = {"auth": AUTH, "cookies": {"c": "hush"}, "middlewares": [middleware]}
        values["trace_configs"] = [aiohttp.TraceConfig()]
        values["request_class"] = type("Request", (aiohttp.ClientRequest,), {})
        return aiohttp.ClientSession(**{option: values[option]}, **keywords)

    server.redirects = lambda request: request.is_for_shard and (302, other.url + request.path)
    with pytest.raises(shardmix.ConfigError, match=r"redirects to another server.*get_client"):
        everything(f"{server.url}/a-000.tar", storage_options={"get_client": get_client})
    assert not other.requests


def test_racing_threads_share_one_transport_without_credentials(monkeypatch):
    def slow_filesystem(*args, **options):
        time.sleep(0.05)
        return filesystem(*args, **options)

    filesystem = fsspec.filesystem
    transport = FsspecTransport(FOR_AIOHTTP, StorageConfig().network)
    monkeypatch.setattr(fsspec, "filesystem", slow_filesystem)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: transport.without_credentials(), range(4)))) == 1


def test_a_proxy_in_the_options_also_serves_other_servers(server, other, tmp_path):
    def relay(handler):
        asked.add(handler.path.rpartition("/")[0])
        handler.path = handler.path.removeprefix(server.url).removeprefix(other.url)

    asked = set()
    (tmp_path / "list.txt").write_text(f"{other.url}/a-000.tar")
    with scripted(relay)(tmp_path) as proxy:
        assert everything(f"{server.url}/list.txt", storage_options=SECRET | {"proxy": proxy.url}) == KEYS
    assert {server.url, other.url} <= asked
    assert not other.requests
