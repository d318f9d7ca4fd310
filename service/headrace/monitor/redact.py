"""Makes text fit to be served: short, printable and without secrets."""

import re

from headrace.config import Config
from headrace.text import printable

_MAX_TEXT_LENGTH = 400
# Their remedy comes last, so it must not be cut off.
_MAX_ERROR_LENGTH = 2000
_HIDDEN = "***"
_SECRET_KEY = re.compile(r"password|secret|token|user\.info|key(\.pem)?$|jaas", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")


class Redactor:
    """A client's error can quote the URL that it tried, or a server's echo of a credential."""

    def __init__(self, config: Config) -> None:
        options = config.output.options if config.output else {}
        sections = (config.kafka, config.schema_registry or {}, config.aws.as_properties(), options)
        secrets = (value for each in sections for key, value in each.items() if _SECRET_KEY.search(key))
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def detail(self, text: str) -> str:
        return shortened(self._without_secrets(text))

    def error(self, text: str) -> str:
        """It keeps its lines."""
        lines = _cut(self._without_secrets(text), _MAX_ERROR_LENGTH).split("\n")
        return "\n".join(map(printable, lines))

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        return without_credentials(text)


def without_credentials(text: str) -> str:
    """Hide the user and password of each URL."""
    return _URL_CREDENTIALS.sub(_HIDDEN, text)


def shortened(text: str) -> str:
    return printable(_cut(text, _MAX_TEXT_LENGTH))


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
