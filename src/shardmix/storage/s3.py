"""S3. Ranges go the plain HTTP way on signed URLs, which is many times faster than through the SDK.

The SDK stays the authority. It repeats any request that a signed URL was refused, and so deals with expired
credentials and with buckets in another region, and gives the error if there is one.
"""

import functools
import os
import time
import urllib.request
from collections.abc import Mapping
from typing import Any, TypeAlias

from shardmix.config.storage import Network
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import AccessDenied, Stat
from shardmix.storage.deadline import count
from shardmix.storage.event_loop import LoopReply, wait_for
from shardmix.storage.faults import classified
from shardmix.storage.filesystem import Filesystem
from shardmix.storage.http import Http
from shardmix.storage.proxy import proxy_named_for
from shardmix.storage.s3_signing import PATTERN_KEY, Signer, signer_like
from shardmix.util.caches import SharedCache

# A bucket's signer, or None if only the SDK can sign for it, and the time at which it was made.
_Signing: TypeAlias = tuple[Signer | None, float]
_SIGNED_SECONDS = 3600
_RENEWED_SECONDS = 300  # the SDK renews temporary credentials when they have ten minutes left
_SIGNERS = 2**8
_LOGIN_SERVICES = {
    "assume-role": "sts",
    "assume-role-with-web-identity": "sts",
    "sso": "sso",
}  # by kind of credentials
_MOST_REFUSALS = (
    3  # of newly signed URLs in a row, before a bucket's policy is taken to forbid them
)


class S3(Filesystem):
    """The backend for buckets of S3 and its likes. Listing and writing go through s3fs."""

    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        config = {
            "connect_timeout": network.timeout,
            "read_timeout": network.timeout,
            "max_pool_connections": network.concurrency,
            "retries": {"total_max_attempts": 1},  # ours go on from the byte reached
        }
        self._has_own_proxies = "proxies" in options.get("config_kwargs", {})
        ours = {
            "config_kwargs": config | options.get("config_kwargs", {}),
            "skip_instance_cache": True,
        }
        super().__init__(url, {**options, **ours}, network)
        self._require_credentials()
        encryption = {
            name: value
            for name, value in self.fs.s3_additional_kwargs.items()
            if "SSECustomer" in name
        }
        self._parameters = self.fs.req_kw | encryption
        self._headers = {"x-amz-request-payer": "requester"} if self.fs.req_kw else {}
        self._http = Http(
            self._headers, network, redirects=False, certificates=self._certificates()
        )
        self._signings: SharedCache[_Signing] = SharedCache(_SIGNERS)  # by bucket and version
        self._split = functools.lru_cache(2**11)(self._split_anew)
        self._by_sdk_only = bool(encryption) or self._has_own_network_settings()
        self._refusals, self._last_refusal = 0, 0.0

    def _connect(self, url: str) -> Any:
        """The SDK reads neither all_proxy nor networks in no_proxy. So once its endpoint is known, it is told."""
        filesystem = self._open(url, self._options)[0]
        filesystem.connect()
        if self._has_own_proxies or not urllib.request.getproxies().keys() & {
            "http",
            "https",
            "all",
        }:
            return filesystem
        proxy = proxy_named_for(filesystem.s3.meta.endpoint_url)
        if proxy:
            proxy.require("http", "https")
        self._options["config_kwargs"]["proxies"] = (
            dict.fromkeys(("http", "https"), proxy.url) if proxy else {}
        )
        filesystem = self._open(url, self._options)[0]
        filesystem.connect()
        return filesystem

    def _split_anew(self, url: str) -> tuple[str, str, str | None]:
        """The bucket, the key and any version. Unless it is `version_aware`, s3fs would drop the version."""
        bucket, key, _ = self.fs.split_path(url)
        return bucket, key, url.partition("?versionId=")[2] or None

    def _require_credentials(self) -> None:
        """A client that found none would never look again, so the next try must make a new one."""
        from botocore import UNSIGNED
        from botocore.exceptions import NoCredentialsError

        if self.fs.s3.meta.config.signature_version is UNSIGNED:
            return
        if "all" in urllib.request.getproxies() and not self._given_secret():
            wait_for(self._refuse_login_around_proxy(), self.fs.loop)
        if not wait_for(self._secret(), self.fs.loop):
            raise NoCredentialsError()

    async def _refuse_login_around_proxy(self) -> None:
        """The SDK fetches temporary credentials with clients of its own, which do not read all_proxy."""
        credentials = (
            await self.fs.session.get_credentials()
        )  # which are fetched only when they are used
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
        """The file or folder of certificates that the SDK trusts, or None if it was told to check none."""
        from botocore.httpsession import get_cert_path

        places = (
            self.fs.client_kwargs.get("verify"),
            self.fs.session.get_config_variable("ca_bundle"),
            os.environ.get("REQUESTS_CA_BUNDLE"),
            True,  # those that come with it
        )
        return get_cert_path(next(place for place in places if place is not None)) or None

    def _has_own_network_settings(self) -> bool:
        """Whether the SDK was told of a proxy or of unusual TLS, which plain requests would pass by."""
        meta = self.fs.s3.meta
        unusual_tls = meta.endpoint_url.startswith("https") and (
            meta.config.client_cert or not self._certificates()
        )
        return bool(self._has_own_proxies or meta.config.proxies or unusual_tls)

    def stat(self, url: str) -> Stat:
        return Backend.stat(self, url)

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        if self._by_sdk_only or self._refusals >= _MOST_REFUSALS:
            return self._get_by_sdk(url, start, end)
        bucket, key, version = self._split(url)
        signer, made = self._signing(bucket, version)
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
        if made > self._last_refusal:  # signers from before the last refusal share its cause
            self._refusals, self._last_refusal = self._refusals + 1, time.monotonic()
        return reply

    def _signing(self, bucket: str, version: str | None) -> _Signing:
        def make() -> _Signing:
            started = time.monotonic()
            return wait_for(self._new_signer(bucket, version), self.fs.loop), started

        signer, made = self._signings.get((bucket, version), make)
        if time.monotonic() - made > _RENEWED_SECONDS or made < self._last_refusal:
            self._signings.forget((bucket, version))
            return self._signings.get((bucket, version), make)
        return signer, made

    async def _new_signer(self, bucket: str, version: str | None) -> Signer | None:
        client = await self.fs.get_s3(bucket)
        client.meta.events.register_first(
            "choose-signer.s3.GetObject", _keep_version_4, "shardmix-sign"
        )
        parameters = self._parameters_for(bucket, PATTERN_KEY, version)
        pattern = await client.generate_presigned_url("get_object", parameters, _SIGNED_SECONDS)
        return signer_like(
            pattern, await self._secret() if "X-Amz-Signature" in pattern else "", self._headers
        )

    def _given_secret(self) -> str | None:
        return self.fs.secret or self.fs.client_kwargs.get("aws_secret_access_key")

    async def _secret(self) -> str:
        if given := self._given_secret():
            return given
        credentials = await self.fs.session.get_credentials()
        return (await credentials.get_frozen_credentials()).secret_key if credentials else ""

    def _parameters_for(self, bucket: str, key: str, version: str | None) -> dict[str, Any]:
        return {
            "Bucket": bucket,
            "Key": key,
            **self._parameters,
            **({"VersionId": version} if version else {}),
        }

    def _get_by_sdk(self, url: str, start: int, end: int) -> Reply:
        reply = wait_for(self._request(url, f"bytes={start}-{end - 1}"), self.fs.loop)
        return reply or self.past_the_end(url, start)

    async def _request(self, url: str, byte_range: str) -> Reply | None:
        """None if the range lies past the end of the file."""
        from botocore.exceptions import ClientError

        bucket, key, version = self._split(url)
        client, parameters = (
            await self.fs.get_s3(bucket),
            self._parameters_for(bucket, key, version),
        )
        try:
            response = await client.get_object(Range=byte_range, **parameters)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                return None
            raise
        reply = LoopReply(
            self.fs.loop, self._network.timeout, response["Body"].read, response["Body"].close
        )
        reply.describe(
            response.get("ContentRange"), response.get("ContentLength"), response.get("ETag", "")
        )
        return reply


def _keep_version_4(signature_version: Any, **_: Any) -> str | None:
    """In its oldest regions botocore would sign URLs with version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None
