"""Signs URLs for all keys of a bucket, after the pattern of one URL that the SDK signed.

A shuffle window touches hundreds of files, and the SDK takes longer to sign one than we take to read from it. Its URL
has everything that it worked out: the endpoint, the region, the date and the token. Only the path and the signature
differ between keys, and the signature is a few hashes (AWS Signature Version 4).
"""

import hashlib
import hmac
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, urlsplit

PATTERN_KEY = "key"
_USUAL_PORTS = {"http": ":80", "https": ":443"}
_SIGNATURE = "&X-Amz-Signature="


class Signer:
    """`pattern` is the SDK's URL for `PATTERN_KEY`, and `headers` are those that requests will have."""

    def __init__(self, pattern: str, secret: str, headers: Mapping[str, str]) -> None:
        parts = urlsplit(pattern)
        self._server, self._folder = (
            f"{parts.scheme}://{parts.netloc}",
            parts.path.removesuffix(PATTERN_KEY),
        )
        self._query = parts.query.partition(_SIGNATURE)[0]
        parameters = dict(parse_qsl(self._query))

        scope = parameters.get("X-Amz-Credential", "").split("/")[-4:]
        self._key = f"AWS4{secret}".encode()
        for step in scope:
            self._key = hmac.digest(self._key, step.encode(), "sha256")
        self._preamble = f"AWS4-HMAC-SHA256\n{parameters.get('X-Amz-Date')}\n{'/'.join(scope)}\n"

        host = parts.netloc.removesuffix(_USUAL_PORTS[parts.scheme])
        names, values = parameters.get("X-Amz-SignedHeaders", ""), {"host": host, **headers}
        query = "&".join(sorted(self._query.split("&"), key=lambda pair: pair.partition("=")[0]))
        header_lines = "".join(f"{name}:{values.get(name)}\n" for name in names.split(";"))
        self._request_after_path = f"{query}\n{header_lines}\n{names}\nUNSIGNED-PAYLOAD"
        self._anonymous = not parameters.keys() - {"versionId"}

    def url(self, key: str) -> str:
        path = self._folder + quote(key, safe="/~", errors="surrogateescape")
        if self._anonymous:
            return f"{self._server}{path}?{self._query}".removesuffix("?")
        request = hashlib.sha256(f"GET\n{path}\n{self._request_after_path}".encode()).hexdigest()
        signature = hmac.digest(self._key, (self._preamble + request).encode(), "sha256").hex()
        return f"{self._server}{path}?{self._query}{_SIGNATURE}{signature}"


def signer_like(pattern: str, secret: str, headers: Mapping[str, str]) -> Signer | None:
    """None unless it arrives at the SDK's very URL, as it does not where another kind of signature is in use."""
    signer = Signer(pattern, secret, headers)
    return signer if signer.url(PATTERN_KEY) == pattern else None
