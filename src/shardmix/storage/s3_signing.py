"""Signs URLs for all keys of a bucket, with one URL that the SDK signed as the template.

A shuffle window touches hundreds of files, and the SDK takes longer to sign one than we take to
read from it. Its URL has everything that it worked out: the endpoint, the region, the date and the
token. Only the path and the signature differ between keys, and the signature is a few hashes (AWS
Signature Version 4).
"""

import hashlib
import hmac
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, urlsplit

TEMPLATE_KEY = "key"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_SIGNATURE = "&X-Amz-Signature="


class Signer:
    """Signs the URLs of one bucket.

    Args:
        template: The SDK's presigned URL for `TEMPLATE_KEY`.
        secret: The secret access key.
        headers: The headers that requests will have, which the signature may cover.
    """

    def __init__(self, template: str, secret: str, headers: Mapping[str, str]) -> None:
        parts = urlsplit(template)
        self._server = f"{parts.scheme}://{parts.netloc}"
        self._folder = parts.path.removesuffix(TEMPLATE_KEY)
        self._query = parts.query.partition(_SIGNATURE)[0]
        parameters = dict(parse_qsl(self._query))

        scope = parameters.get("X-Amz-Credential", "").split("/")[-4:]
        signing_key = f"AWS4{secret}".encode()
        for step in scope:
            signing_key = hmac.digest(signing_key, step.encode(), "sha256")
        preamble = f"AWS4-HMAC-SHA256\n{parameters.get('X-Amz-Date')}\n{'/'.join(scope)}\n"
        # Each URL goes on from a copy of this, since `hmac.digest` would give up the GIL.
        self._signed_preamble = hmac.new(signing_key, preamble.encode(), "sha256")

        host = parts.netloc.removesuffix(_DEFAULT_PORTS[parts.scheme])
        names = parameters.get("X-Amz-SignedHeaders", "")
        values = {"host": host, **headers}
        query = "&".join(sorted(self._query.split("&"), key=lambda pair: pair.partition("=")[0]))
        header_lines = "".join(f"{name}:{values.get(name)}\n" for name in names.split(";"))
        self._request_after_path = f"{query}\n{header_lines}\n{names}\nUNSIGNED-PAYLOAD"
        self._anonymous = not parameters.keys() - {"versionId"}

    def url(self, key: str) -> str:
        """Return the signed URL of an object."""
        path = self._folder + quote(key, safe="/~", errors="surrogateescape")
        if self._anonymous:
            return f"{self._server}{path}?{self._query}".removesuffix("?")
        request = hashlib.sha256(f"GET\n{path}\n{self._request_after_path}".encode()).hexdigest()
        signature = self._signed_preamble.copy()
        signature.update(request.encode())
        return f"{self._server}{path}?{self._query}{_SIGNATURE}{signature.hexdigest()}"


def signer_like(template: str, secret: str, headers: Mapping[str, str]) -> Signer | None:
    """Return a signer if it reproduces the SDK's URL. With other kinds of signature it does not."""
    signer = Signer(template, secret, headers)
    return signer if signer.url(TEMPLATE_KEY) == template else None
