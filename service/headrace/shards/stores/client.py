"""Makes obstore's client, and turns its errors into Headrace's without the secrets that they may quote."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import obstore.store
from obstore.exceptions import (
    BaseError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnknownConfigurationKeyError,
)

from headrace.errors import AccessDenied, ConfigError, Outage
from headrace.text import printable

# A metadata service that answers 408, 429 or 5xx is there, and may do better soon.
_BUSY = re.compile(r"status code: (408|429|5\d\d)\b")

# A client with no credentials asks the machine's metadata service. Outside a cloud, that failure looks like
# a store that is down. To tell them apart, this has each cloud's request and what to do when it fails.
_REMEDIES = {
    re.compile(r"Error performing \w+ http://[^/\s]+/+latest/(api/token|meta-data/iam/)"): (
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or access_key_id and secret_access_key in the "
        "store's options. A web identity token, an ECS or EKS container's role and an EC2 instance's role "
        "are also read. Profiles, ~/.aws and SSO are not: for those, first run "
        '`eval "$(aws configure export-credentials --format env)"`'
    ),
    re.compile(r"Error performing \w+ http://[^/\s]+/computeMetadata/v1/"): (
        "Set GOOGLE_APPLICATION_CREDENTIALS, or service_account in the store's options, to a service "
        "account's key file. The file from `gcloud auth application-default login` and the machine's own "
        "service account are also read"
    ),
    re.compile(r"Error performing \w+ http://[^/\s]+/metadata/identity/oauth2/token"): (
        "Set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY, or account_key or sas_key in the store's "
        "options. A client secret, a workload identity and a managed identity are also read, and `az login` "
        "is if AZURE_USE_AZURE_CLI is true"
    ),
}


class NoCredentials(AccessDenied):
    def __str__(self) -> str:
        return self.cause


def missing_credentials(failure: str) -> NoCredentials | None:
    """Return the error to raise if this failure was a search for credentials that found none."""
    for request, remedy in _REMEDIES.items():
        if request.search(failure) and not _BUSY.search(failure):
            return NoCredentials(
                "store",
                f"found no credentials for the store. {remedy}. The metadata service gave none: {failure}",
            )
    return None


# Callers retry for ever, and report while they do. The client's own retries are for brief failures.
_RETRIES: Any = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=10),
    "backoff": {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=2), "base": 2},
}
_TIMEOUTS = {"connect_timeout": "5s", "timeout": "60s"}
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"),
}
_HTTP_OPTIONS = {
    *_TIMEOUTS,
    "allow_http",
    "allow_invalid_certificates",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "root_certificate",
}

_SECRET_OPTION = re.compile("key|secret|token|password|credential|sas")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S+")
_RESPONSE_BODY = re.compile(r"(?<=status code: )(\d{3}[A-Za-z ]*):.*", re.DOTALL)
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")
_REFUSED = re.compile(r"status code: 40[13]\b")
_NO_SUCH_FILE = re.compile(r"<Code>(NoSuchKey|BlobNotFound)</Code>")
_NO_SUCH_BUCKET = re.compile(r"<Code>(NoSuchBucket|ContainerNotFound)</Code>")
_MAYBE_SUCCEEDED = re.compile(r"Server returned error response|\(NoSuchUpload\)")
_DEBUG_DUMP = "\n\nDebug source:"
_INNERMOST_CAUSE = re.compile(r'message: "([^"]+)",\s*\}|\b(TimedOut)\b')


def connect(url: str, options: Mapping[str, str]) -> obstore.store.ObjectStore:
    """Make a client. It sends nothing until the first request."""
    options = {key.lower(): value for key, value in options.items()}
    http: dict[str, Any] = dict(_TIMEOUTS)
    endpoints = [value for key, value in options.items() if "endpoint" in key or "base_url" in key]
    variables = _ENDPOINT_VARIABLES.get(url.partition("://")[0], ())
    endpoints = endpoints or [os.environ.get(name, "") for name in variables]
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        http["allow_http"] = True
    http |= {key: value for key, value in options.items() if key in _HTTP_OPTIONS}
    config: dict[str, Any] = {key: value for key, value in options.items() if key not in _HTTP_OPTIONS}
    make: Any = obstore.store.from_url
    try:
        client: obstore.store.ObjectStore = make(
            url, config=config, client_options=http, retry_config=_RETRIES
        )
    except UnknownConfigurationKeyError:  # It names only one.
        unknown = [f"unknown key {key!r}" for key in config if not _is_known_option(url, key)]
        raise ConfigError(f"cannot use the store's options: {', '.join(unknown)}") from None
    except (BaseError, ValueError) as error:
        raise ConfigError(f"cannot use the store's options: {_describe(error, options)}") from None
    return client


def _is_known_option(url: str, key: str) -> bool:
    make: Any = obstore.store.from_url
    try:
        make(url, config={key: ""})
    except (BaseError, ValueError) as error:
        return not isinstance(error, UnknownConfigurationKeyError)
    return True


@contextmanager
def store_errors(options: Mapping[str, str], expected: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Translate obstore's errors. The original is not chained, because a traceback would show its secrets."""
    try:
        yield
    except expected:
        raise
    except (BaseError, OSError) as error:
        raise _classify(error, _describe(error, options)) from None


def says_no_such_file(error: FileNotFoundError) -> bool:
    """Whether a 404 is about the file. A missing bucket or a broken gateway gives the same exception."""
    return bool(_NO_SUCH_FILE.search(str(error)))


def may_have_succeeded(error: Outage) -> bool:
    """Whether obstore may have reported a failure for a request that took effect.

    It fails an upload whose last step it sent twice. It also fails any 200 from S3 that contains
    "InternalError" or "SlowDown", and the answer to an upload or a delete repeats the path with its topic.
    """
    return bool(_MAYBE_SUCCEEDED.search(error.cause))


def _classify(error: Exception, cause: str) -> Outage:
    if no_credentials := missing_credentials(cause):
        return no_credentials
    if isinstance(error, PermissionDeniedError | UnauthenticatedError) or _REFUSED.search(str(error)):
        return AccessDenied("store", cause)
    if _NO_SUCH_BUCKET.search(str(error)):
        return Outage("store", f"the bucket does not exist. Create it, or correct its name. {cause}")
    return Outage("store", cause)


def _describe(error: Exception, options: Mapping[str, str]) -> str:
    """Return the error's text without secrets."""
    text, _, dump = str(error).partition(_DEBUG_DUMP)
    code = _ERROR_CODE.search(text)
    text = _RESPONSE_BODY.sub(r"\1", text)  # A body may echo the request's signature and token.
    if detail := code or _INNERMOST_CAUSE.search(dump):
        text += f" ({detail[detail.lastindex or 0]})"
    for key, value in options.items():
        if value and _SECRET_OPTION.search(key.lower()):
            text = text.replace(value, "***")
    return printable(_URL_SECRETS.sub("", text))
