"""Finds what the `$ref`s of a JSON Schema refer to."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from headrace.errors import SchemaError

_DATA_KEYWORDS = ("const", "default", "enum", "examples")
_NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


class References:
    """Follows `$ref` among the given documents. Nothing is ever fetched."""

    def __init__(self, documents: Iterable[tuple[str, Any]]) -> None:
        """A document is known by its name (a file's, or a registry reference's) and by its `$id`."""
        self._by_address: dict[str, Any] = {}
        self._bases: dict[int, str] = {}
        for name, document in documents:
            self._by_address[name] = document
            self._index(document, name)

    def follow(self, schema: dict[str, Any]) -> Any:
        reference = schema["$ref"]
        address = _joined(self._bases.get(id(schema), ""), reference)
        file_name = reference.rpartition("/")[2] if not reference.startswith("#") else address
        for candidate in (address, reference, file_name):
            if (target := self._find(candidate)) is not None:
                return target
        raise SchemaError(
            f"$ref {reference!r} is not among the schema's files or registry references, and is never fetched"
        )

    def _find(self, address: str) -> Any:
        document, fragment = urldefrag(address)
        if not fragment.startswith("/"):
            return self._by_address.get(address.removesuffix("#"))
        target = self._by_address.get(document)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, list):
            for item in node:
                self._index(item, base)
        if not isinstance(node, dict):
            return
        if isinstance(own := node.get("$id", node.get("id")), str):
            address = _joined(base, own).removesuffix("#")
            self._by_address[address] = node
            base = urldefrag(address).url
        if isinstance(anchor := node.get("$anchor"), str):
            self._by_address[f"{base}#{anchor}"] = node
        self._bases[id(node)] = base
        for keyword, value in node.items():
            if keyword in _NAMED_SCHEMA_KEYWORDS and isinstance(value, dict):
                self._index(list(value.values()), base)
            elif keyword not in _DATA_KEYWORDS:
                self._index(value, base)


def _joined(base: str, reference: str) -> str:
    """`urljoin` alone drops a base such as `urn:orders`."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)
