"""Says what a fault means, whichever client raised it: absent, refused, or worth another try."""

import contextlib
import email.utils
import html
import json
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any

from shardmix.errors import ConfigError, ShardmixError
from shardmix.storage.base import AccessDenied, Hidden, NotFound
from shardmix.util.text import describe_error, printable, redact_urls_in

# What servers answer for an absent file, to those who may not list files or have no signature.
_HIDING_STATUSES = (400, 401, 403, 405, 406)
_HIDING_CODE = "PublicAccessNotPermitted"  # Azure's, with a 409
# Causes of such a refusal which say nothing of whether the file exists, or even say that it does.
_COULD_NOT_LOOK = re.compile(
    r"^(ExpiredToken|TokenRefreshRequired|Invalid(Token|AccessKeyId|ObjectState|AuthenticationInfo)"
    r"|SignatureDoesNotMatch|RequestTimeTooSkewed|AuthenticationFailed"
    r"|GatedRepo|Repo(sitory)?NotFound|KMS\.)"
    r"|invalid[ _](token|credentials)|\btoken (has |is )?expired|\bexpired token|rate limit",
    re.IGNORECASE,
)
_CREDENTIAL_ERROR_NAME = re.compile(
    "Credential|RefreshError|Authentication|TokenRetrieval|SSOToken"
)
_SECRET = re.compile(r"(?i)\b(bearer\s+|(?:sig|signature|token|credential)=)\S+")


class TransientError(Exception):
    """A fault that may be gone on the next try. `wait` is the seconds the server asked to wait."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


def status_error(
    status: int, headers: Mapping[str, str] | None = None, cause: str = ""
) -> Exception:
    """Return the error for an HTTP status.

    Args:
        status: The reply's status.
        headers: The reply's headers, which may give a cause or ask for a wait.
        cause: The cause in the reply's body. It is used unless the headers have one.
    """
    headers = {name.lower(): value for name, value in (headers or {}).items()}
    code = _error_code(headers)
    cause = headers.get("x-error-message") or cause
    if code not in cause:
        cause = f"{code}: {cause}".removesuffix(": ")
    safe_cause = printable(_SECRET.sub(r"\1...", redact_urls_in(cause.partition("\n")[0])), 200)
    summary = f"HTTP {status}: {safe_cause}" if safe_cause else f"HTTP {status}"

    wait = _requested_wait(status, headers)
    is_throttled = status == 429 or (status == 403 and wait > 0)
    is_timing = status in (408, 425) or cause.startswith("RequestTimeout")
    if status >= 500 or is_throttled or is_timing:
        return TransientError(f"the server is unavailable ({summary})", wait)

    could_not_look = _COULD_NOT_LOOK.search(cause)
    if status in (404, 410) and not could_not_look:
        return NotFound(f"not found ({summary})")
    may_be_absent = (status in _HIDING_STATUSES or code == _HIDING_CODE) and not could_not_look
    error_type = Hidden if may_be_absent else AccessDenied
    if status in (401, 403, 404, 407):
        return error_type(
            f"access denied ({summary}). Check the credentials, or whether a signed URL has expired"
        )
    return error_type(f"the server refused the request ({summary})")


def with_hint(error: ShardmixError, hint: str) -> ShardmixError:
    """Return an error of the same type, with one more sentence."""
    return type(error)(f"{error}. {hint}")


def cause_in(page: bytes) -> str:
    """Return the code and message of an XML or JSON error page. The rest may repeat secrets."""
    text = page.decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        document = json.loads(text)
        error = document.get("error", document)
        return str(error if isinstance(error, str) else error["message"])
    return html.unescape(": ".join(re.findall(r"<(?:Code|Message)>([^<]*)<", text)[:2]))


def classified(error: Exception) -> Exception:
    """Turn any client's error into one of ours or a `TransientError`. A bug's is left as it is."""
    if isinstance(error, ShardmixError | TransientError):
        return error
    # Filesystems wrap what their clients raise, often as FileNotFoundError whatever it was.
    for cause in _chain_of(error):
        if isinstance(cause, ConfigError):  # from one of our hooks in the client
            return cause
        if reply := _reply_of(cause):
            return status_error(*reply)
        if _CREDENTIAL_ERROR_NAME.search(type(cause).__name__):
            return TransientError(
                f"credentials could not be fetched ({describe_error(cause)}). Check storage_options"
            )
    name = type(error).__name__
    description = describe_error(error)
    if isinstance(error, FileNotFoundError | IsADirectoryError):
        return NotFound("not found")
    if isinstance(error, PermissionError):
        return Hidden(f"access denied ({description}). Check the credentials in storage_options")
    if isinstance(error, ssl.SSLCertVerificationError) or "Certificate" in name:
        return AccessDenied(
            f"access denied ({description}). Check the server's certificate. To trust a private "
            "authority, name its file in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
        )
    if isinstance(error, ValueError | TypeError | NotImplementedError) or "Validation" in name:
        return AccessDenied(
            f"the request could not be made ({description}). Check the URL and storage_options"
        )
    if type(error).__module__ == "builtins" and not isinstance(error, OSError | EOFError):
        return error
    return TransientError("timed out (network.timeout)" if "Timeout" in name else description)


def _error_code(headers: Mapping[str, str]) -> str:
    """Return the error code in the headers of the Hub, Azure or an OAuth server."""
    if code := headers.get("x-error-code") or headers.get("x-ms-error-code"):
        return code
    challenge = re.search(r'\berror="?(\w+)', headers.get("www-authenticate", ""))
    return challenge[1] if challenge else ""


def _requested_wait(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds of ``Retry-After``, or else those until a rate limit is reset."""
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    with contextlib.suppress(ValueError, OverflowError):
        if retry_date := email.utils.parsedate_tz(retry_after):
            # The server's clock may differ from ours.
            server_date = email.utils.parsedate_tz(headers.get("date", ""))
            now = email.utils.mktime_tz(server_date) if server_date else time.time()
            return max(0, email.utils.mktime_tz(retry_date) - now)
    reset = re.search(r"\bt\s*=\s*(\d+)", headers.get("ratelimit", ""))
    return float(reset[1]) if reset and status == 429 else 0


def _chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yield an error, its cause, that one's cause, and so on."""
    yield error
    if error.__cause__:
        yield from _chain_of(error.__cause__)


def _reply_of(error: Any) -> tuple[int, Mapping[str, str], str] | None:
    """Return the status, headers and cause of the HTTP reply behind a client's error, if any."""
    response = getattr(error, "response", None)
    name = type(error).__name__
    if isinstance(response, dict) and "ResponseMetadata" in response:  # botocore
        metadata = response["ResponseMetadata"]
        details = response.get("Error", {})
        cause = ": ".join(filter(None, [details.get("Code"), details.get("Message")]))
        return metadata.get("HTTPStatusCode", 500), metadata.get("HTTPHeaders", {}), cause
    if isinstance(getattr(response, "status_code", None), int):  # Azure, the Hub, requests, httpx
        cause = getattr(error, "server_message", None) or getattr(error, "message", "")
        if "Repo" in name:
            cause = f"{name.removesuffix('Error')}: {cause}"
        return error.response.status_code, error.response.headers, cause
    if name == "HttpError" and str(error.code).isdecimal():  # gcsfs
        return int(error.code), {}, str(error.message)
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs too
        return 403, {}, str(error).partition("\n")[2]
    if isinstance(getattr(error, "status", None), int) and error.status >= 400:  # aiohttp
        return error.status, getattr(error, "headers", None) or {}, ""
    return None
