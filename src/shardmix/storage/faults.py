"""The one place that says what a fault means, whichever client raised it: absent, refused, or worth another try."""

import contextlib
import email.utils
import html
import json
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any

from shardmix.errors import ShardmixError
from shardmix.storage.base import AccessDenied, Hidden, NotFound
from shardmix.util.text import describe_error, printable, redact_urls_in

# The statuses that servers give for a file that is not there, to those who may not know that or have no signature.
_HIDING = (400, 401, 403, 405, 406)
_HIDING_CODE = "PublicAccessNotPermitted"  # Azure's, with a 409
# Causes of such a refusal which say nothing of whether the file is there, or even say that it is.
_COULD_NOT_LOOK = re.compile(
    r"^(ExpiredToken|TokenRefreshRequired|Invalid(Token|AccessKeyId|ObjectState|AuthenticationInfo)|SignatureDoesNotMatch"
    r"|RequestTimeTooSkewed|AuthenticationFailed|GatedRepo|Repo(sitory)?NotFound|KMS\.)"
    r"|invalid[ _](token|credentials)|\btoken (has |is )?expired|\bexpired token|rate limit",
    re.IGNORECASE,
)
_CREDENTIAL_FAULT = re.compile(
    "Credential|RefreshError|Authentication|TokenRetrieval|SSOToken"
)  # in an error's type
_AUTHORITY = (
    "To trust a private authority, name its file in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
)
_SECRET = re.compile(r"(?i)\b(bearer\s+|(?:sig|signature|token|credential)=)\S+")


class TransientError(Exception):
    """A fault that may be gone on the next try. The server may have asked to `wait` so many seconds before that."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


def status_error(
    status: int, headers: Mapping[str, str] | None = None, cause: str = ""
) -> Exception:
    """The error for an HTTP status. `cause` is the server's own, unless its headers have one."""
    headers = {name.lower(): value for name, value in (headers or {}).items()}
    code = headers.get("x-error-code") or headers.get("x-ms-error-code") or ""
    cause = headers.get("x-error-message") or cause
    if challenge := re.search(r'\berror="?(\w+)', headers.get("www-authenticate", "")):
        code = code or challenge[1]
    cause = cause if code in cause else f"{code}: {cause}".removesuffix(": ")
    said = printable(_SECRET.sub(r"\1...", redact_urls_in(cause.partition("\n")[0])), 200)
    reply = f"HTTP {status}: {said}" if said else f"HTTP {status}"
    wait = _asked_wait(status, headers)
    if (
        status >= 500
        or status in (408, 425, 429)
        or cause.startswith("RequestTimeout")
        or (status == 403 and wait)
    ):
        return TransientError(f"the server is unavailable ({reply})", wait)
    could_not_look = _COULD_NOT_LOOK.search(cause)
    if status in (404, 410) and not could_not_look:
        return NotFound(f"not found ({reply})")
    kind = (
        Hidden
        if (status in _HIDING or code == _HIDING_CODE) and not could_not_look
        else AccessDenied
    )
    if status in (401, 403, 404, 407):
        return kind(
            f"access denied ({reply}). Check the credentials, or whether a signed URL has expired"
        )
    return kind(f"the server refused the request ({reply})")


def after_redirect(error: Exception) -> Exception:
    """Add to another server's refusal that it got none of the headers."""
    if not isinstance(error, AccessDenied):
        return error
    return type(error)(
        f"{error}. It came from another server after a redirect, which gets no storage_options or login"
    )


def cause_in(page: bytes) -> str:
    """The code and message of an error page in XML or JSON. The rest may repeat the request's secrets."""
    text = page.decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        document = json.loads(text)
        error = document.get("error", document)
        return str(error if isinstance(error, str) else error["message"])
    return html.unescape(": ".join(re.findall(r"<(?:Code|Message)>([^<]*)<", text)[:2]))


def _asked_wait(status: int, headers: Mapping[str, str]) -> float:
    """The seconds of ``Retry-After``, as a number or a date, or else those until a rate limit is reset."""
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", asked):
        return float(asked)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(asked):
            now = email.utils.parsedate_tz(
                headers.get("date", "")
            )  # the server's clock may differ from ours
            return max(
                0,
                email.utils.mktime_tz(date) - (email.utils.mktime_tz(now) if now else time.time()),
            )
    reset = re.search(r"\bt\s*=\s*(\d+)", headers.get("ratelimit", ""))
    return float(reset[1]) if reset and status == 429 else 0


def classified(error: Exception) -> Exception:
    """Any client's error as one of ours, or as `TransientError`. An error in a program stays as it is."""
    if isinstance(error, ShardmixError | TransientError):
        return error
    # Filesystems wrap what their clients raise, often as FileNotFoundError whatever the status was.
    for own in _causes(error):
        if _CREDENTIAL_FAULT.search(type(own).__name__) and not _reply_of(own):
            return TransientError(
                f"credentials could not be fetched ({describe_error(own)}). Check storage_options"
            )
        if reply := _reply_of(own):
            return status_error(*reply)
    if isinstance(error, FileNotFoundError | IsADirectoryError):
        return NotFound("not found")
    if isinstance(error, PermissionError):
        return Hidden(
            f"access denied ({describe_error(error)}). Check the credentials in storage_options"
        )
    if isinstance(error, ssl.SSLCertVerificationError) or "Certificate" in type(error).__name__:
        return AccessDenied(
            f"access denied ({describe_error(error)}). Check the server's certificate. {_AUTHORITY}"
        )
    if (
        isinstance(error, ValueError | TypeError | NotImplementedError)
        or "Validation" in type(error).__name__
    ):
        return AccessDenied(
            f"the request could not be made ({describe_error(error)}). Check the URL and storage_options"
        )
    if type(error).__module__ == "builtins" and not isinstance(error, OSError | EOFError):
        return error
    return TransientError(
        "timed out (network.timeout)"
        if "Timeout" in type(error).__name__
        else describe_error(error)
    )


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__:
        yield from _causes(error.__cause__)


def _reply_of(error: Any) -> tuple[int, Mapping[str, str], str] | None:
    """The status, headers and cause of the reply that an error stands for, in each client's way of keeping them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict) and "ResponseMetadata" in response:  # botocore
        facts, said = response["ResponseMetadata"], response.get("Error", {})
        cause = ": ".join(filter(None, [said.get("Code"), said.get("Message")]))
        return facts.get("HTTPStatusCode", 500), facts.get("HTTPHeaders", {}), cause
    if isinstance(
        getattr(response, "status_code", None), int
    ):  # Azure's, the Hub's, requests and httpx
        cause = getattr(error, "server_message", None) or getattr(error, "message", "")
        named = type(error).__name__.removesuffix("Error")
        return (
            error.response.status_code,
            error.response.headers,
            f"{named}: {cause}" if "Repo" in named else cause,
        )
    if type(error).__name__ == "HttpError" and str(error.code).isdecimal():  # gcsfs
        return int(error.code), {}, str(error.message)
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs too
        return 403, {}, str(error).partition("\n")[2]
    if isinstance(getattr(error, "status", None), int) and error.status >= 400:  # aiohttp
        return error.status, getattr(error, "headers", None) or {}, ""
    return None
