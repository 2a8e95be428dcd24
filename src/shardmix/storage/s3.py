"""S3. Our HTTP client reads ranges from signed URLs, which is many times faster than the SDK.

The SDK stays the authority. It repeats any request that a signed URL was refused, and so deals with
expired credentials and with buckets in another region, and gives the error if there is one. The
next URLs are then signed with what it has learned.
"""

import functools
import os
import time
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmix.config.storage import Network
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import AccessDenied, Stat
from shardmix.storage.deadline import count
from shardmix.storage.event_loop import AsyncReply, wait_for
from shardmix.storage.faults import classified
from shardmix.storage.filesystem import Filesystem
from shardmix.storage.http import Http
from shardmix.storage.proxy import proxy_named_for
from shardmix.storage.s3_signing import TEMPLATE_KEY, Signer, signer_like
from shardmix.storage.socket_transport import SocketTransport
from shardmix.util.caches import SharedCache

_SIGNATURE_SECONDS = 3600
_RENEWAL_SECONDS = 300  # the SDK renews temporary credentials when they have ten minutes left
_MAX_SIGNERS = 2**8
# After so many newly signed URLs were refused in a row, a bucket's policy is taken to forbid them.
_MAX_REFUSALS = 3
_CONFIGURED_REGION = "shardmix_region"  # a key of ours in the context of the SDK's request
# The service that each kind of temporary credentials is fetched from.
_LOGIN_SERVICES = {"assume-role": "sts", "assume-role-with-web-identity": "sts", "sso": "sso"}


class _CachedSigner(NamedTuple):
    signer: Signer | None  # None if only the SDK can sign for the bucket
    created_at: float


class S3(Filesystem):
    """The backend for S3 and compatible stores. Listing and writing go through s3fs."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        default_config = {
            "connect_timeout": network.timeout,
            "read_timeout": network.timeout,
            "max_pool_connections": network.concurrency,
            "retries": {"total_max_attempts": 1},  # our retries go on from the byte reached
        }
        given_config = options.get("config_kwargs", {})
        self._has_proxy_option = "proxies" in given_config
        overrides = {"config_kwargs": default_config | given_config, "skip_instance_cache": True}
        super().__init__(url, {**options, **overrides}, network)
        self._require_credentials()

        encryption = {
            name: value
            for name, value in self.fs.s3_additional_kwargs.items()
            if "SSECustomer" in name
        }
        self._parameters = self.fs.req_kw | encryption
        self._headers = {"x-amz-request-payer": "requester"} if self.fs.req_kw else {}
        transport = SocketTransport(network, self._certificates())
        self._http = Http(transport, self._headers, follows_redirects=False)
        self._signers: SharedCache[_CachedSigner] = SharedCache(_MAX_SIGNERS)
        self._split = functools.lru_cache(2**11)(self._split_url)
        self._needs_sdk = bool(encryption) or self._has_special_network_settings()
        self._refusals = 0
        self._last_refusal_at = 0.0

    def stat(self, url: str) -> Stat:
        return Backend.stat(self, url)

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        if self._needs_sdk or self._refusals >= _MAX_REFUSALS:
            return self._get_by_sdk(url, start, end)
        bucket, key, version = self._split(url)
        signer, created_at = self._signer_for(bucket, version)
        if signer is None:
            return self._get_by_sdk(url, start, end)
        try:
            reply = self._http.get(signer.url(key), start, end, total)
        except Exception as error:
            if not isinstance(classified(error), AccessDenied):
                raise
        else:
            self._refusals = 0
            return reply
        count("requests")
        reply = self._get_by_sdk(url, start, end)
        if created_at > self._last_refusal_at:  # an older signer shares that refusal's cause
            self._refusals += 1
            self._last_refusal_at = time.monotonic()
        return reply

    def _connect(self, url: str) -> Any:
        """Connect, and once the endpoint is known, again with the environment's proxy for it.

        The SDK by itself reads neither all_proxy nor networks in no_proxy.
        """
        filesystem = self._url_to_fs(url)[0]
        filesystem.connect()
        environment_has_proxy = urllib.request.getproxies().keys() & {"http", "https", "all"}
        if self._has_proxy_option or not environment_has_proxy:
            return filesystem
        proxies = {}
        if proxy := proxy_named_for(filesystem.s3.meta.endpoint_url):
            proxy.require("http", "https")
            proxies = {"http": proxy.url, "https": proxy.url}
        self._options["config_kwargs"]["proxies"] = proxies
        filesystem = self._url_to_fs(url)[0]
        filesystem.connect()
        return filesystem

    def _split_url(self, url: str) -> tuple[str, str, str | None]:
        """Return the bucket, the key and any version, which s3fs drops unless `version_aware`."""
        bucket, key, _ = self.fs.split_path(url)
        return bucket, key, url.partition("?versionId=")[2] or None

    def _require_credentials(self) -> None:
        """Raise if the client found no credentials. It never looks again, but a new one does."""
        from botocore import UNSIGNED
        from botocore.exceptions import NoCredentialsError

        if self.fs.s3.meta.config.signature_version is UNSIGNED:
            return
        if "all" in urllib.request.getproxies() and not self._given_secret():
            wait_for(self._refuse_login_around_proxy(), self.fs.loop)
        if not wait_for(self._secret(), self.fs.loop):
            raise NoCredentialsError()

    async def _refuse_login_around_proxy(self) -> None:
        """Raise if the SDK would bypass all_proxy as it fetches temporary credentials."""
        credentials = await self.fs.session.get_credentials()  # fetched only when they are used
        service = _LOGIN_SERVICES.get(credentials.method) if credentials else None
        if service is None:
            return
        async with self.fs.session.create_client(service, self.fs.s3.meta.region_name) as client:
            endpoint = client.meta.endpoint_url
        proxy = proxy_named_for(endpoint)
        if proxy and proxy.variable == "all_proxy":
            proxy.refuse(
                "is set, but the AWS SDK does not read it when it fetches credentials",
                f"Run export {endpoint.partition('://')[0]}_proxy=$all_proxy",
            )

    def _certificates(self) -> str | None:
        """Return the path of the authorities that the SDK trusts, or None if it checks none."""
        from botocore.httpsession import get_cert_path

        settings = (
            self.fs.client_kwargs.get("verify"),
            self.fs.session.get_config_variable("ca_bundle"),
            os.environ.get("REQUESTS_CA_BUNDLE"),
            True,  # the bundle that comes with the SDK
        )
        return get_cert_path(next(value for value in settings if value is not None)) or None

    def _has_special_network_settings(self) -> bool:
        """Return whether the SDK has a proxy or unusual TLS, which our client would ignore."""
        meta = self.fs.s3.meta
        if self._has_proxy_option or meta.config.proxies:
            return True
        if not meta.endpoint_url.startswith("https"):
            return False
        return bool(meta.config.client_cert) or not self._certificates()

    def _signer_for(self, bucket: str, version: str | None) -> _CachedSigner:
        """Return a bucket's signer. It is renewed when it is old, and after any refusal."""

        def create() -> _CachedSigner:
            started = time.monotonic()
            return _CachedSigner(wait_for(self._new_signer(bucket, version), self.fs.loop), started)

        key = (bucket, version)
        cached = self._signers.get(key, create)
        is_old = time.monotonic() - cached.created_at > _RENEWAL_SECONDS
        if is_old or cached.created_at < self._last_refusal_at:
            self._signers.forget(key)
            return self._signers.get(key, create)
        return cached

    async def _new_signer(self, bucket: str, version: str | None) -> Signer | None:
        client = await self.fs.get_s3(bucket)
        _sign_urls_like_requests(client)
        parameters = self._parameters_for(bucket, TEMPLATE_KEY, version)
        template = await client.generate_presigned_url("get_object", parameters, _SIGNATURE_SECONDS)
        secret = await self._secret() if "X-Amz-Signature" in template else ""
        return signer_like(template, secret, self._headers)

    def _given_secret(self) -> str | None:
        return self.fs.secret or self.fs.client_kwargs.get("aws_secret_access_key")

    async def _secret(self) -> str:
        if given := self._given_secret():
            return given
        credentials = await self.fs.session.get_credentials()
        return (await credentials.get_frozen_credentials()).secret_key if credentials else ""

    def _parameters_for(self, bucket: str, key: str, version: str | None) -> dict[str, Any]:
        parameters = {"Bucket": bucket, "Key": key, **self._parameters}
        if version:
            parameters["VersionId"] = version
        return parameters

    def _get_by_sdk(self, url: str, start: int, end: int) -> Reply:
        reply = wait_for(self._get_object(url, f"bytes={start}-{end - 1}"), self.fs.loop)
        return reply or self.past_the_end(url, start)

    async def _get_object(self, url: str, byte_range: str) -> Reply | None:
        """Request a range with the SDK. Return None if it lies past the end of the file."""
        from botocore.exceptions import ClientError

        bucket, key, version = self._split(url)
        client = await self.fs.get_s3(bucket)
        parameters = self._parameters_for(bucket, key, version)
        try:
            response = await client.get_object(Range=byte_range, **parameters)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                return None
            raise
        body = response["Body"]
        reply = AsyncReply(self.fs.loop, self._network.timeout, body.read, body.close)
        reply.describe(
            response.get("ContentRange"), response.get("ContentLength"), response.get("ETag", "")
        )
        return reply


def _sign_urls_like_requests(client: Any) -> None:
    """Have a client sign URLs for the endpoint, region and version that its own requests use."""
    events = client.meta.events
    resolution = "before-endpoint-resolution.s3"
    events.register_first(resolution, _keep_regional_endpoint, "shardmix-endpoint")
    events.register_last(resolution, _keep_region_of_bucket, "shardmix-region")
    events.register_first("choose-signer.s3.GetObject", _keep_version_4, "shardmix-sign")


def _keep_regional_endpoint(builtins: Mapping[str, Any], context: dict[str, Any], **_: Any) -> None:
    """Avoid the global endpoint, which does not serve the regions that were added since 2019."""
    if context.get("is_presign_request"):
        context["use_global_endpoint"] = False
        context[_CONFIGURED_REGION] = builtins.get("AWS::Region")


def _keep_region_of_bucket(builtins: Mapping[str, Any], context: dict[str, Any], **_: Any) -> None:
    """Sign for the region that the SDK was redirected to. It would sign for the configured one."""
    region = builtins.get("AWS::Region")
    if context.get(_CONFIGURED_REGION, region) != region:
        context.setdefault("signing", {})["region"] = region


def _keep_version_4(signature_version: Any, **_: Any) -> str | None:
    """Choose signature version 4. In old regions botocore picks 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None
