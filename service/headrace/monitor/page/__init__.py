"""The status page, put together from the files beside this one so that it needs no other request."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files


def _read(*names: str) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text(encoding="utf-8") for name in names)


def _csp_hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = _read(
    "format.js", "elements.js", "chart.js", "features.js", "topic.js", "join.js", "dataset.js", "page.js"
)

PAGE = _read("page.html").replace("/* style */", _STYLE).replace("/* script */", _SCRIPT).encode()
CONTENT_POLICY = (
    f"default-src 'none'; style-src {_csp_hash(_STYLE)}; script-src {_csp_hash(_SCRIPT)}; "
    "connect-src 'self'; img-src data:"
)
