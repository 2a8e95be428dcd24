"""What servers may do within HTTP: slow and chunked replies, redirects, logins, TLS and closed connections."""

import base64
import itertools
import json

import fsspec
import pytest

import shardmix
from shardmix.storage import idle_connections
from tests.support.data import all_keys, everything, flat, index, padded, write_subset
from tests.support.server import Server, self_signed

SHARDS, KEYS = "/a-{000..001}.tar", all_keys("a", 60)
QUICK = {"network": {"backoff": 0.005}}
AIOHTTP = {"client_kwargs": {"trust_env": False}}  # any option besides headers chooses aiohttp
both_clients = pytest.mark.parametrize("options", [{}, AIOHTTP], ids=["built-in", "aiohttp"])
both_accesses = pytest.mark.parametrize("access", ["seek", "sequential"])


@pytest.fixture(autouse=True)
def data(tmp_path):
    index(write_subset(tmp_path, "a", [30, 30], padded(20_000)))


@pytest.fixture
def other_server(tmp_path):
    with Server(tmp_path).running() as running:
        yield running


def loader_of(root, network=(), fields=None, **subset):
    subsets = {"a": shardmix.Subset(root + SHARDS, **subset)}
    return shardmix.Loader(shardmix.Mixer(subsets, 10, shuffle=False, network=dict(network), fields=fields))


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def header_values(server, name):
    return {request.headers.get(name) for request in server.requests}


@both_clients
def test_a_dripping_reply_is_given_up_and_goes_on_from_the_byte_reached(server, options):
    """No gap between its bytes is as long as the timeout, and it would take hours."""
    loader, turns = (
        loader_of(server.url, {"timeout": 0.5, "backoff": 0.005}, storage_options=options),
        itertools.count(),
    )
    server.drips = lambda request: request.path == "/a-001.tar" and next(turns) == 0
    assert flat(loader) == KEYS
    assert loader.stats()["retries"] >= 1
    (_, start, length), *later = [entry for entry in server.log if entry[0] == "/a-001.tar"]
    assert any(start + length < again < start + length + 200 for _, again, _ in later)


@both_clients
@both_accesses
@pytest.mark.parametrize("framing", ["chunked", "close"])
def test_replies_without_a_length_are_read(server, options, access, framing):
    server.framing = framing
    loader = loader_of(server.url, storage_options=options, access=access)
    assert flat(loader) == KEYS
    assert loader.stats()["retries"] == 0


@both_clients
@pytest.mark.parametrize("framing", ["chunked", "close"])
def test_a_cut_reply_without_a_length_does_not_pass_for_a_whole_one(server, options, framing):
    server.framing, server.fault_rate, server.faults = framing, 0.7, ["cut"]
    assert (
        everything(server.url + SHARDS, {"network": {"backoff": 0.001, "retries": 40}}, storage_options=options) == KEYS
    )
    assert "cut" in server.injected


@pytest.mark.filterwarnings("ignore:.*ignores Range")
@both_accesses
def test_a_chunking_server_that_ignores_range_never_tells_a_size_and_is_still_read(server, access):
    server.framing, server.ranges = "chunked", False
    assert everything(server.url + SHARDS, access=access) == KEYS


@both_clients
@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_connections_are_used_again(server, options, framing):
    server.framing = framing
    loader = loader_of(server.url, {"concurrency": 2}, ["txt"], storage_options=options)  # a request for each sample
    assert flat(loader) == flat(loader) == KEYS
    assert len(server.requests) > 120
    assert len(server.connections) <= 4


@pytest.mark.quick
def test_idle_connections_that_the_server_closed_cost_no_retry(server):
    loader = loader_of(server.url, {"retries": 0}, ["txt"])
    assert flat(loader) == KEYS
    before = len(server.connections)
    server.hang_up()
    assert flat(loader) == KEYS
    assert len(server.connections) > before


class TestRedirects:
    @pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
    def test_a_relative_one_is_followed_with_the_headers(self, server, status):
        server.redirects = lambda request: request.path.startswith("/old/") and (status, request.path[4:] + "?moved")
        assert everything(f"{server.url}/old{SHARDS}", storage_options={"headers": {"X-Token": "t"}}) == KEYS
        assert header_values(server, "x-token") == {"t"}
        assert all(request.query == "moved" for request in server.requests if request.path == "/a-001.tar")

    @both_clients
    def test_the_range_goes_along_to_another_server_and_the_authorization_does_not(self, server, other_server, options):
        server.redirects = lambda request: (302, other_server.url + request.path)
        assert everything(server.url + SHARDS, storage_options=options | {"headers": {"Authorization": "t"}}) == KEYS
        assert header_values(server, "authorization") == {"t"}
        assert header_values(other_server, "authorization") == {None}
        assert header_values(other_server, "range") == header_values(server, "range")

    def test_no_own_header_or_login_reaches_another_server(self, server, other_server):
        server.redirects = lambda request: (307, other_server.url + request.path)
        options = {"headers": {"X-Api-Key": "hunter2", "Cookie": "hunter2"}}
        assert everything(server.url.replace("//", "//me:hunter2@") + SHARDS, storage_options=options) == KEYS
        for name in ("x-api-key", "cookie", "authorization"):
            assert None not in header_values(server, name)
            assert header_values(other_server, name) == {None}
        assert header_values(other_server, "host") == {other_server.url.removeprefix("http://")}

    def test_the_signature_of_a_location_is_sent_as_written_and_never_shown(self, server, other_server):
        signature = other_server.query = "Signature=hunter2%2B%2f%7E==&Policy=a,b~*"
        server.redirects = lambda request: (302, f"{other_server.url}{request.path}?{signature}")
        loader = loader_of(server.url)
        assert flat(loader) == KEYS
        other_server.query = "expired"
        with pytest.raises(shardmix.StorageError, match="403") as caught:
            list(loader)
        assert "hunter2" not in str(caught.value)

    @both_clients
    def test_a_loop_is_an_error_that_says_so(self, server, options):
        server.redirects = lambda request: request.is_for_shard and (302, request.path)
        with pytest.raises(shardmix.StorageError, match=r"a-00\d\.tar: .*(?i:redirect)"):
            everything(server.url + SHARDS, {"network": {"retries": 1, "backoff": 0.005}}, storage_options=options)


class TestLogins:
    @pytest.fixture(autouse=True)
    def protected(self, server):
        server.refuses = lambda request: request.headers.get("authorization") != basic("me:hunter2@/:") and 401
        self.url = server.url.replace("//", "//me:hunter2%40%2F%3A@")

    @both_clients
    def test_a_user_and_password_in_the_url_are_sent_as_basic_authorization(self, server, options):
        assert everything(self.url + SHARDS, storage_options=options) == KEYS
        assert header_values(server, "host") == {server.url.removeprefix("http://")}

    def test_the_password_is_in_no_state_plan_or_cache_file(self, tmp_path, cache):
        (tmp_path / "_shardmix/index.json").unlink()
        loader = loader_of(self.url)
        assert flat(loader) == KEYS
        assert "hunter2" not in f"{json.dumps(loader.state_dict())} {loader.dataset.plan()}"
        files = [path for path in cache.rglob("*") if path.is_file()]
        assert files
        assert not [path for path in files if b"hunter2" in bytes(path) + path.read_bytes()]

    @both_clients
    @pytest.mark.parametrize("status", [401, 404, 503])
    def test_the_password_is_in_no_error(self, server, options, status):
        loader = loader_of(self.url, {"retries": 0}, storage_options=options)
        server.status["a-001.tar"] = status
        with pytest.raises(shardmix.ShardmixError, match=rf"{server.url}/a-001\.tar: .*HTTP {status}") as caught:
            list(loader)
        assert "hunter2" not in str(caught.value)

    def test_the_password_is_in_no_warning(self, server):
        server.ranges = False
        with pytest.warns(shardmix.ShardmixWarning, match="ignores Range") as caught:
            everything(self.url + SHARDS)
        assert not [warning for warning in caught if "hunter2" in str(warning.message)]

    def test_a_header_with_a_line_break_is_refused_and_not_shown(self, server):
        with pytest.raises(shardmix.ConfigError, match="line break") as caught:
            everything(server.url + SHARDS, storage_options={"headers": {"Authorization": "Bearer hunter2\n"}})
        assert "hunter2" not in str(caught.value)
        assert not server.requests

    def test_options_besides_headers_go_to_aiohttp(self, server):
        options = {"headers": {"Authorization": basic("me:hunter2@/:")}, "cookies": {"visit": "7"}}
        assert everything(server.url + SHARDS, storage_options=options) == KEYS
        assert header_values(server, "cookie") == {"visit=7"}
        assert all("aiohttp" in agent for agent in header_values(server, "user-agent"))

    def test_headers_alone_keep_the_built_in_client(self, server):
        options = {"headers": {"Authorization": basic("me:hunter2@/:")}}
        assert everything(server.url + SHARDS, storage_options=options) == KEYS
        assert header_values(server, "user-agent") == {"shardmix"}


class TestHttps:
    @pytest.fixture
    def server(self, tmp_path):
        self.certificate = self_signed(tmp_path / "own.pem")
        with Server(tmp_path, self.certificate).running() as running:
            yield running

    @both_accesses
    def test_a_certificate_in_ssl_cert_file_is_trusted(self, server, monkeypatch, access):
        monkeypatch.setenv("SSL_CERT_FILE", self.certificate)
        loader = loader_of(server.url, access=access)
        assert flat(loader) == KEYS
        assert flat(shardmix.Loader(loader.dataset, num_workers=2)) == KEYS  # forked while connections are open
        assert flat(loader) == KEYS
        assert loader.stats()["retries"] == 0

    def test_faults_and_closed_connections_change_nothing(self, server, monkeypatch):
        monkeypatch.setenv("SSL_CERT_FILE", self.certificate)
        loader = loader_of(server.url, {"timeout": 0.3, "backoff": 0.005, "retries": 20}, ["txt"])
        server.hang_up()
        server.fault_rate = 0.3
        assert flat(loader) == KEYS
        assert loader.stats()["retries"] > 0

    @both_clients
    def test_an_untrusted_certificate_is_refused_before_any_request(self, server, options):
        with pytest.raises(shardmix.StorageError, match="certificate verify failed") as caught:
            everything(server.url + SHARDS, QUICK, storage_options=options)
        assert "gave up after" not in str(caught.value)
        assert not server.requests

    def test_a_trusted_certificate_for_another_host_is_refused(self, tmp_path, monkeypatch):
        certificate = self_signed(tmp_path / "other.pem", "DNS:other.invalid")
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        with Server(tmp_path, certificate).running() as server, pytest.raises(shardmix.StorageError, match="mismatch"):
            everything(server.url + SHARDS, QUICK)
        assert not server.requests

    def test_aiohttp_takes_its_own_tls_settings(self, server):
        assert everything(server.url + SHARDS, storage_options={"ssl": False}) == KEYS


def test_a_cookie_from_a_redirect_goes_back_to_that_server_alone(server, other_server):
    server.cookie = "ticket=7; Path=/; HttpOnly"
    server.redirects = lambda request: (
        302,
        (other_server.url if request.headers.get("cookie") == "ticket=7" else "") + request.path,
    )
    assert flat(loader_of(server.url)) == KEYS
    assert header_values(other_server, "cookie") == {None}


def test_headers_in_fsspecs_own_configuration_are_sent(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer 1"}})
    server.refuses = lambda request: request.headers.get("authorization") != "Bearer 1" and 401
    assert flat(loader_of(server.url)) == KEYS


@pytest.mark.parametrize("expired", [False, True], ids=["young", "old"])
def test_connections_that_were_dropped_in_silence_cost_one_timeout_at_most(server, expired, monkeypatch):
    server.latency = 0.1  # so that the build opens many connections
    loader = loader_of(server.url, {"timeout": 1, "retries": 1, "backoff": 0.005})
    dropped, server.latency = set(server.connections), 0
    assert len(dropped) > 2
    server.holds = lambda request: request.connection in dropped
    if expired:
        monkeypatch.setattr(idle_connections, "IDLE_SECONDS", 0)
    assert flat(loader) == KEYS
    assert bool(server.held) != expired


def test_subsets_that_are_opened_together_share_the_limit_on_requests(server, tmp_path):
    for subset, shard in itertools.product(range(8), range(12)):
        (tmp_path / f"{subset}-{shard}.tar").hardlink_to(tmp_path / "a-000.tar")
        (tmp_path / f"{subset}-{shard}_stats.json").write_text('{"successes": 30}')
    server.latency = 0.05
    subsets = {str(subset): f"{server.url}/{subset}-{{0..11}}.tar" for subset in range(8)}
    shardmix.Mixer(subsets, 10, network={"concurrency": 8})
    assert len(server.connections) <= 8 + len(subsets)  # each subset's own thread makes single requests too
