"""What servers say when they refuse, how long they ask us to wait, and the ways to them."""

import base64
import gzip
import json
import os
import select
import socket
import threading

import pytest

import shardmix
from shardmix.config.storage import Network
from shardmix.storage.base import AccessDenied, Hidden, Monitor
from shardmix.storage.faults import TransientError, cause_in, status_error
from shardmix.storage.remote import retrying
from tests.support.clouds import scripted
from tests.support.data import all_keys, everything, write_subset
from tests.support.server import Server, self_signed

QUICK = {"network": {"retries": 2, "backoff": 0.01}}
CLIENTS = pytest.mark.parametrize("client", [{}, {"client_kwargs": {}}], ids=["ours", "aiohttp"])


class NoWait(threading.Event):
    def __init__(self):
        super().__init__()
        self.waits = []

    def wait(self, seconds):
        self.waits.append(seconds)


def failing(*errors):
    left = list(errors)

    def action():
        if left:
            raise left.pop(0)
        return "done"

    return action


@pytest.mark.quick
@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Wed, 21 Oct 2026 07:28:40 GMT", "Date": "Wed, 21 Oct 2026 07:28:00 GMT"}, 40),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"Retry-After": "86400"}, 300),
        ({"Retry-After": "soon"}, 0),
    ],
)
def test_the_wait_that_a_server_asks_for(headers, seconds):
    stopped, warnings = NoWait(), []
    monitor = Monitor(lambda _, message: warnings.append(message), stopped)
    assert retrying(failing(status_error(429, headers)), Network(), monitor) == "done"
    assert stopped.waits == [pytest.approx(seconds, abs=0.1)]
    assert len(warnings) == (seconds > 10)


@pytest.mark.parametrize("error", [KeyError("x"), AttributeError("x"), AssertionError(), ZeroDivisionError()])
def test_errors_in_a_program_are_not_retried(error):
    with pytest.raises(type(error)):
        retrying(failing(error), Network(), Monitor(stopped=NoWait()))


@CLIENTS
@pytest.mark.parametrize(
    ("status", "code", "absent"),
    [
        (403, "AccessDenied", True),
        (400, "ExpiredToken", False),
        (403, "InvalidObjectState", False),
        (423, "Locked", False),
    ],
)
def test_only_a_plain_refusal_of_an_optional_file_counts_as_absent(tmp_path, client, status, code, absent):
    write_subset(tmp_path, "a", [3])
    page = f"<Error><Code>{code}</Code><Message>Why</Message><Token-0>hush</Token-0></Error>".encode()
    with scripted(lambda h: not h.path.endswith(".tar") and h.page(status, page))(tmp_path) as server:
        if absent:
            assert everything(f"{server.url}/a-000.tar", storage_options=client) == all_keys("a", 3)
        else:
            with pytest.raises(shardmix.StorageError, match=rf"HTTP {status}: {code}: Why\)"):
                everything(f"{server.url}/a-000.tar", storage_options=client)


@pytest.mark.parametrize(
    ("status", "headers", "cause", "kind"),
    [
        (403, {}, "AccessDenied: no s3:ListBucket on arn:aws:s3:::archived-expired-kms", Hidden),
        (401, {"WWW-Authenticate": 'Bearer error="invalid_token"'}, "", AccessDenied),
        (401, {}, cause_in(b'{"message": "Token expired"}'), AccessDenied),
        (403, {"Retry-After": "1"}, "", TransientError),
    ],
)
def test_what_a_refusal_means(status, headers, cause, kind):
    assert type(status_error(status, headers, cause)) is kind


@pytest.mark.parametrize("name", [".nv-meta/.info.json", "_shardmix/index.json"])
def test_an_unreadable_local_file_is_passed_over_only_if_it_holds_no_splits(tmp_path, monkeypatch, name):
    shards, really_open = write_subset(tmp_path, "a", [3]), os.open

    def refusing(path, *arguments, **keywords):  # the tests may run as root, who can read anything
        if str(path) == str(tmp_path / name):
            raise PermissionError
        return really_open(path, *arguments, **keywords)

    monkeypatch.setattr(os, "open", refusing)
    if name.startswith(".nv-meta"):
        with pytest.raises(shardmix.ConfigError, match=r"permission denied\. Without that file.*set split: all"):
            everything(shards)
        assert everything(shards, split="all") == all_keys("a", 3)
    else:
        with pytest.warns(shardmix.ShardmixWarning, match="worked out from the shards"):
            assert everything(shards) == all_keys("a", 3)


def test_a_proxys_password_stays_out_of_messages(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://me:hush/x@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(shardmix.ConfigError, match="Percent-encode") as error:
        everything("http://127.0.0.1:9/a.tar")
    assert "hush" not in str(error.value)


@pytest.mark.parametrize("failures", [1, 100])
def test_a_failed_credential_fetch_is_retried_and_hides_no_split(tmp_path, monkeypatch, failures):
    folder = tmp_path / f"bucket{failures}"
    for name in ("train", "val"):
        write_subset(folder, name, [2])
    (folder / ".nv-meta").mkdir()
    (folder / ".nv-meta/.info.json").write_text(json.dumps({"shard_counts": {"train-000.tar": 2, "val-000.tar": 2}}))
    (folder / ".nv-meta/split.yaml").write_text("split_parts: {train: [train-000.tar], val: [val-000.tar]}")
    keys = json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"})
    (tmp_path / "keys.sh").write_text(
        f"echo >> {tmp_path}/n; [ $(wc -l < {tmp_path}/n) -gt {failures} ] && echo '{keys}'"
    )
    (tmp_path / "aws").write_text(f"[default]\ncredential_process = sh {tmp_path}/keys.sh\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with Server(tmp_path).running() as server:
        shards, options = f"s3://{folder.name}/{{train,val}}-000.tar", {"endpoint_url": server.url}
        if failures == 1:
            with pytest.raises(shardmix.ConfigError, match="split: train"):
                everything(shards, QUICK, storage_options=options)
        else:
            with pytest.raises(shardmix.StorageError, match=r"credentials could not be fetched.*3 tries"):
                everything(shards, QUICK, storage_options=options)


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Key": "k"}},
        {"client_kwargs": {"headers": {"X-Key": "k"}, "cookies": {"c": "k"}}, "params": {"key": "k"}},
    ],
)
def test_a_redirect_is_followed_as_written_and_without_credentials(tmp_path, options):
    write_subset(tmp_path, "a", [3])
    with Server(tmp_path).running() as other, Server(tmp_path).running() as server:
        other.query = "name=UTF-8%27%27a&type=x%2Ftar&Signature=a%2Fb~%7E"
        server.redirects = lambda request: request.is_for_shard and (302, f"{other.url}{request.path}?{other.query}")
        assert everything(f"{server.url}/a-000.tar", storage_options=options) == all_keys("a", 3)
    assert {request.headers.get("x-key") for request in server.requests} == {"k"}
    assert {request.headers.get("x-key") for request in other.requests} == {None}
    assert not any("cookie" in request.headers for request in other.requests)


@CLIENTS
@pytest.mark.parametrize("bypassed", [False, True])
def test_plain_requests_go_through_the_proxy(tmp_path, monkeypatch, client, bypassed):
    write_subset(tmp_path, "a", [3])
    logins = set()

    def relay(handler):
        logins.add(handler.headers["Proxy-Authorization"])
        handler.path = handler.path.removeprefix(server.url)

    with Server(tmp_path).running() as server, scripted(relay)(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:p%40ss@"))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if bypassed else "")
        assert everything(f"{server.url}/a-000.tar", storage_options=client) == all_keys("a", 3)
    assert bool(server.requests) == bypassed
    assert logins == (set() if bypassed else {"Basic " + base64.b64encode(b"me:p@ss").decode()})


def test_https_goes_through_a_tunnel(tmp_path, monkeypatch):
    write_subset(tmp_path, "a", [3])
    certificate, tunnels = self_signed(tmp_path / "server.pem"), set()

    def tunnel(handler):
        tunnels.add(handler.path)
        with socket.create_connection(("127.0.0.1", server.server_port)) as far:
            handler.reply(200, None)
            other = {far: handler.connection, handler.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)
        return True

    with Server(tmp_path, certificate).running() as server, scripted(tunnel)(tmp_path) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert everything(f"{server.url}/a-000.tar") == all_keys("a", 3)
    assert tunnels == {f"127.0.0.1:{server.server_port}"}


@CLIENTS
def test_a_manifest_with_a_content_encoding(tmp_path, client):
    write_subset(tmp_path, "a", [3])
    body = gzip.compress(b'{"a-000.tar": 3}')
    with scripted(lambda h: "sizes" in h.path and h.page(200, body, Content_Encoding="gzip"))(tmp_path) as server:
        assert everything(f"{server.url}/sizes.json", storage_options=client) == all_keys("a", 3)


def test_a_command_that_fails_half_way_is_run_again(tmp_path):
    write_subset(tmp_path, "a", [30])
    command = f"pipe:cd {tmp_path}; mkdir once 2>&- && head -c 20000 a-000.tar && exit 1; cat a-000.tar"
    assert everything(command, QUICK) == all_keys("a", 30)


def test_a_command_that_gives_other_bytes_when_run_again(tmp_path):
    write_subset(tmp_path, "a", [30]), write_subset(tmp_path, "b", [30])
    command = f"pipe:cd {tmp_path}; mkdir once 2>&- && head -c 20000 b-000.tar && exit 1; cat a-000.tar"
    with pytest.raises(shardmix.StorageError, match="other bytes"):
        everything(command, QUICK)
