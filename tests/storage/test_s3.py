"""S3, whose ranges go by signed URLs. SeaweedFS checks the signatures, and our server shows who asked."""

import itertools
import json
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

import boto3
import pytest

import shardmix
from shardmix.config.storage import Network
from shardmix.storage.s3 import S3
from tests.support.clouds import scripted
from tests.support.data import all_keys, everything, flat, index, padded, write_subset
from tests.support.server import Server, self_signed

KEYS = all_keys("a", 40)
seaweedfs_only = pytest.mark.parametrize("bucket", ["seaweedfs"], indirect=True)


def loader_of(shards, options, **settings):
    subset = shardmix.Subset(shards, storage_options=options)
    return shardmix.Loader(shardmix.Mixer({"a": subset}, 10, shuffle=False, **settings))


@pytest.fixture
def sdk_requests(monkeypatch):
    """The keys that the SDK itself has asked for. It would hide a wrong signature of ours, by repeating the request."""
    from aiobotocore.client import AioBaseClient

    keys, call = [], AioBaseClient._make_api_call

    def recorded(client, operation, parameters):
        if operation == "GetObject":
            keys.append(parameters["Key"])
        return call(client, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", recorded)
    return keys


@seaweedfs_only
@pytest.mark.parametrize("name", ["a b", "a+b", "100%", "a%20b%2F", "day=1", "~a", "données-写真", "a&b#c,d;e'(f)@g"])
def test_keys_with_special_characters_are_signed_and_read_rightly(bucket, tmp_path, name, sdk_requests):
    write_subset(tmp_path / name, "a", [20, 20])
    for path in list((tmp_path / name).iterdir()):
        path.rename(path.with_name(f"{name}{path.name[1:]}"))
    index(tmp_path / name)
    bucket.publish()
    for shards in (f"{name}-{{000..001}}.tar", "*.tar"):
        assert everything(f"{bucket.url}/{name}/{shards}", storage_options=bucket.options) == KEYS
    assert sdk_requests == []


@seaweedfs_only
@pytest.mark.parametrize("shards", ["a-000.tar", "*.tar"])
@pytest.mark.parametrize(
    "keys", [{"key": "testing", "secret": "hunter2"}, {"key": "nobody", "secret": "hunter2"}, {"anon": True}], ids=str
)
def test_wrong_keys_are_an_error_that_says_so_without_the_secret(bucket, tmp_path, keys, shards):
    write_subset(tmp_path, "a", [5])
    bucket.publish()
    with pytest.raises(shardmix.StorageError, match=r"subset 's'.*s3://tests/.*access denied.*credentials") as caught:
        everything(f"{bucket.url}/{shards}", storage_options=bucket.options | keys)
    for text in ("hunter2", "Signature=", "gave up"):
        assert text not in str(caught.value)


@seaweedfs_only
def test_keys_in_storage_options_come_before_those_of_the_environment(bucket, tmp_path, monkeypatch, sdk_requests):
    index(write_subset(tmp_path, "a", [20, 20]))
    bucket.publish()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    options = bucket.options | {"key": "testing", "secret": "testing"}
    assert everything(bucket.url + "/a-{000..001}.tar", storage_options=options) == KEYS
    assert sdk_requests == []


@seaweedfs_only
def test_a_public_bucket_is_read_without_keys(bucket, tmp_path):
    index(write_subset(tmp_path, "a", [20, 20]))
    client, name = boto3.client("s3", **bucket.options), uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        client.put_object(Bucket=name, Key=str(path.relative_to(tmp_path)), Body=path.read_bytes())
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{name}/*"}
    client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    assert everything(f"s3://{name}/a-{{000..001}}.tar", storage_options=bucket.options | {"anon": True}) == KEYS


@pytest.mark.parametrize("setting", ["AWS_CA_BUNDLE", "verify"])
def test_certificates_that_the_sdk_was_told_of_are_trusted(tmp_path, monkeypatch, setting):
    index(write_subset(tmp_path / "data", "a", [20, 20]))
    certificate = self_signed(tmp_path / "own.pem")
    if setting == "AWS_CA_BUNDLE":
        monkeypatch.setenv(setting, certificate)
    with Server(tmp_path, certificate).running() as server:
        options = {"endpoint_url": server.url, "client_kwargs": {"verify": certificate} if setting == "verify" else {}}
        assert everything("s3://data/a-{000..001}.tar", storage_options=options) == KEYS


def test_a_missing_bundle_does_not_pass_for_a_missing_shard(tmp_path, server, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "gone.pem"))
    with pytest.raises(shardmix.ConfigError, match=r"does not exist\. Correct AWS_CA_BUNDLE"):
        everything("s3://data/a.tar", storage_options={"endpoint_url": server.url.replace("http", "https")})


def by_signed_url(request):
    return "X-Amz-Signature=" in request.query


@pytest.mark.parametrize(("status", "options"), [(400, {}), (301, {"client_kwargs": {"region_name": "us-west-2"}})])
def test_a_bucket_in_another_region_goes_back_to_signed_urls(tmp_path, status, options):
    index(write_subset(tmp_path / "data", "a", [20, 20], padded(20_000)))

    def other_region(handler):
        if "/eu-north-1/s3/" in unquote(handler.path) + handler.headers.get("Authorization", ""):
            return False
        code = "PermanentRedirect" if status == 301 else "AuthorizationHeaderMalformed"
        page = f"<Error><Code>{code}</Code><Region>eu-north-1</Region></Error>"
        return handler.page(status, page.encode(), x_amz_bucket_region="eu-north-1")

    with scripted(other_region)(tmp_path) as server:
        loader = loader_of("s3://data/a-{000..001}.tar", {"endpoint_url": server.url, **options}, fields=["txt"])
        server.forget()
        assert flat(loader) == KEYS
    assert len(server.requests) >= len(KEYS)
    assert all(map(by_signed_url, server.requests))


@pytest.mark.parametrize(
    ("region", "bucket_name", "host"),
    [
        ("af-south-1", "data", "data.s3.af-south-1.amazonaws.com"),
        ("eu-west-1", "my.data", "s3.eu-west-1.amazonaws.com"),
    ],
)
def test_urls_are_signed_for_the_endpoint_of_the_region(region, bucket_name, host):
    """Signing makes no request."""
    backend = S3(f"s3://{bucket_name}", {"client_kwargs": {"region_name": region}}, Network())
    url = backend._signer_for(bucket_name, None).signer.url("a.tar")
    assert urlsplit(url).netloc == host
    assert f"/{region}/s3/" in unquote(url)


class TestWhoAsks:
    SHARDS = "s3://data/a-{000..001}.tar"

    @pytest.fixture(autouse=True)
    def data(self, server, tmp_path):
        index(write_subset(tmp_path / "data", "a", [20, 20], padded(20_000)))
        self.options = {"endpoint_url": server.url}

    def loader(self, **options):
        """It makes a request for each sample, one at a time."""
        return loader_of(self.SHARDS, self.options | options, fields=["txt"], network={"concurrency": 1, "retries": 0})

    def test_every_range_goes_by_a_signed_url(self, server):
        assert flat(self.loader()) == KEYS
        assert len(server.shard_log()) >= len(KEYS)
        assert all(map(by_signed_url, server.requests))

    def test_anonymous_requests_carry_no_signature(self, server):
        assert flat(self.loader(anon=True)) == KEYS
        assert not [request for request in server.requests if request.query or "authorization" in request.headers]

    @pytest.mark.parametrize("status", [400, 403])
    def test_the_sdk_takes_over_where_signed_urls_are_refused(self, server, status):
        server.refuses = lambda request: by_signed_url(request) and status
        loader = self.loader()
        assert flat(loader) == KEYS
        assert any(map(by_signed_url, server.requests))
        server.forget()
        assert flat(loader) == KEYS
        assert all(request.headers.get("authorization", "").startswith("AWS4-HMAC") for request in server.requests)

    def test_one_expired_url_does_not_end_the_use_of_signed_urls(self, server):
        loader, turns = self.loader(), itertools.count()
        server.forget()
        server.refuses = lambda request: request.is_for_shard and next(turns) == 5 and 403
        assert flat(loader) == KEYS
        assert sum(not by_signed_url(request) for request in server.requests) == 1

    def test_a_request_that_the_sdk_repeats_is_counted_twice(self, server):
        loader, turns = self.loader(), itertools.count()
        server.forget()
        server.refuses = lambda request: request.is_for_shard and next(turns) == 5 and 403
        assert flat(loader) == KEYS
        assert loader.stats()["requests"] == len(server.requests)

    def test_requester_pays_is_said_in_every_request(self, server):
        assert flat(self.loader(requester_pays=True)) == KEYS
        assert {request.headers.get("x-amz-request-payer") for request in server.requests} == {"requester"}

    def test_no_signature_or_token_is_in_an_error_or_a_state(self, server):
        loader = self.loader(key="testing", secret="hunter2", token="hunter2")
        server.status["a-001.tar"] = 403
        with pytest.raises(shardmix.StorageError, match=r"s3://data/a-001\.tar: access denied") as caught:
            list(loader)
        shown = f"{caught.value} {json.dumps(loader.state_dict())}"
        assert "hunter2" not in shown
        assert "Signature" not in shown
