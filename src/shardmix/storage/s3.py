"""S3. Its SDK signs a URL once for each file, and the ranges then go the plain HTTP way, which is many times faster.

The SDK stays the authority. It repeats any request that a signed URL was refused, and so deals with expired
credentials and with buckets in another region, and gives the error if there is one.
"""

import os
import time
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from shardmix.config.access import Network
from shardmix.storage.backend import Backend, Reply
from shardmix.storage.base import Denied, Stat
from shardmix.storage.event_loop import LoopReply, wait_for
from shardmix.storage.faults import classified
from shardmix.storage.filesystem import Filesystem
from shardmix.storage.http import Http
from shardmix.util.threads import SharedCache

_SIGNED_SECONDS = 3600
_SIGNED_URLS = 2**12
_MOST_REFUSALS = 3  # of newly signed URLs in a row, before a bucket's policy is taken to forbid them


class _Signed(NamedTuple):
    url: str
    made: float


class S3(Filesystem):
    def __init__(self, url: str, options: Mapping[str, Any], network: Network) -> None:
        config = {
            "connect_timeout": network.timeout,
            "read_timeout": network.timeout,
            "max_pool_connections": network.concurrency,
            "retries": {"total_max_attempts": 1},  # ours go on from the byte reached
        }
        super().__init__(url, {**options, "config_kwargs": config | options.get("config_kwargs", {})}, network)
        self.fs.connect()
        encryption = {name: value for name, value in self.fs.s3_additional_kwargs.items() if "SSECustomer" in name}
        self._parameters = self.fs.req_kw | encryption
        self._http = Http({"x-amz-request-payer": "requester"} if self.fs.req_kw else {}, network, redirects=False)
        self._signed: SharedCache[_Signed] = SharedCache(_SIGNED_URLS)
        self._by_sdk_only = bool(encryption) or self._has_own_network_settings()
        self._refusals, self._last_refusal = 0, 0.0

    def _has_own_network_settings(self) -> bool:
        """Whether the SDK was told of a proxy or of certificates, which plain requests would pass by."""
        meta = self.fs.s3.meta
        endpoint = urlsplit(meta.endpoint_url)
        proxied = endpoint.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(endpoint.netloc)
        certificates = "verify" in self.fs.client_kwargs or "AWS_CA_BUNDLE" in os.environ or meta.config.client_cert
        return bool(proxied or meta.config.proxies or certificates)

    def stat(self, url: str) -> Stat:
        return Backend.stat(self, url)

    def get(self, url: str, start: int, end: int, total: int | None) -> Reply:
        if self._by_sdk_only or self._refusals >= _MOST_REFUSALS:
            return self._get_by_sdk(url, start, end)
        signed = self._signed_url(url)
        try:
            reply = self._http.get(signed.url, start, end, total)
        except Exception as error:
            if not isinstance(classified(error), Denied):
                raise
        else:
            self._refusals = 0
            return reply
        self._signed.forget(url)
        reply = self._get_by_sdk(url, start, end)
        if signed.made > self._last_refusal:  # URLs from before the last refusal share its cause
            self._refusals, self._last_refusal = self._refusals + 1, time.monotonic()
        return reply

    def _signed_url(self, url: str) -> _Signed:
        def sign() -> _Signed:
            started = time.monotonic()
            return _Signed(wait_for(self._sign(url), self.fs.loop), started)

        if time.monotonic() - (signed := self._signed.get(url, sign)).made < _SIGNED_SECONDS / 2:
            return signed
        self._signed.forget(url)
        return self._signed.get(url, sign)

    async def _client_and_parameters(self, url: str) -> tuple[Any, dict[str, Any]]:
        bucket, key, version = self.fs.split_path(url)
        parameters = {"Bucket": bucket, "Key": key, **self._parameters, **({"VersionId": version} if version else {})}
        return await self.fs.get_s3(bucket), parameters

    async def _sign(self, url: str) -> str:
        client, parameters = await self._client_and_parameters(url)
        client.meta.events.register_first("choose-signer.s3.GetObject", _keep_version_4, "shardmix-sign")
        return await client.generate_presigned_url("get_object", parameters, _SIGNED_SECONDS)

    def _get_by_sdk(self, url: str, start: int, end: int) -> Reply:
        reply = wait_for(self._request(url, f"bytes={start}-{end - 1}"), self.fs.loop)
        return reply or self.past_the_end(url, start)

    async def _request(self, url: str, byte_range: str) -> Reply | None:
        """None if the range lies past the end of the file."""
        from botocore.exceptions import ClientError

        client, parameters = await self._client_and_parameters(url)
        try:
            response = await client.get_object(Range=byte_range, **parameters)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                return None
            raise
        reply = LoopReply(self.fs.loop, self._network.timeout, response["Body"].read, response["Body"].close)
        reply.describe(response.get("ContentRange"), response.get("ContentLength"), response.get("ETag", ""))
        return reply


def _keep_version_4(signature_version: Any, **_: Any) -> str | None:
    """In its oldest regions botocore would sign URLs with version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version == "s3v4-query" else None
