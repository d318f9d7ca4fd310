"""A registry's answer about one schema, and warnings for the data contract rules in it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from headrace.decode.format import SchemaSource
from headrace.errors import AccessDenied, Outage, SchemaError
from headrace.text import printable

_SCHEMA_TYPES = {"avro": ("AVRO",), "protobuf": ("PROTOBUF",), "json": ("JSON", "AVRO")}


class Forbidden(AccessDenied):
    """The credentials are accepted, but not for this request."""


class Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class Rule(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    tags: list[str] | None = None
    expr: str | None = None
    disabled: bool | None = None


class RuleSet(msgspec.Struct, rename="camel"):
    domain_rules: list[Rule] | None = None
    migration_rules: list[Rule] | None = None
    encoding_rules: list[Rule] | None = None


class Metadata(msgspec.Struct):
    tags: dict[str, list[str]] | None = None
    """By the path of a field, which may hold wildcards."""


class Answer(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[Reference] | None = None
    subject: str | None = None
    version: int | None = None
    id: int | None = None
    metadata: Metadata | None = None
    rule_set: RuleSet | None = None


def parse_answer(body: Any) -> Answer:
    """A proxy or a registry in trouble can answer 200 with anything, which says nothing of the schema."""
    try:
        answer = msgspec.convert(body, Answer, strict=False)
    except msgspec.ValidationError as error:
        raise Outage("registry", f"its answer is not a schema: {error}") from None
    if not answer.schema.strip():
        raise Outage("registry", "it answered with an empty schema")
    return answer


def check_schema_type(schema_type: str, format: str) -> None:
    if schema_type not in _SCHEMA_TYPES[format]:
        raise SchemaError(f"it is a {schema_type} schema, and the topic's format is {format}")


_TAGS = "confluent:tags"

_Field = tuple[str, list[Any]]
"""A field's name and its tags."""


def rule_warnings(answer: Answer, source: SchemaSource) -> tuple[str, ...]:
    rules = answer.rule_set or RuleSet()
    enabled = [
        rule for rule in (rules.domain_rules or []) + (rules.encoding_rules or []) if not rule.disabled
    ]
    encrypting = [rule for rule in enabled if (rule.type or "").upper().startswith("ENCRYPT")]
    migrating = [rule for rule in rules.migration_rules or () if not rule.disabled]
    if not encrypting and not migrating:
        return ()
    fields = list((answer.metadata.tags or {}).items()) if answer.metadata else []
    with suppress(SchemaError, ValueError, RecursionError):  # The decoder reports a schema that is invalid.
        fields += _fields(source, answer.schema_type)
    warnings = [_encryption(rule, fields) for rule in encrypting]
    warnings += [_migration(rule, fields) for rule in migrating]
    return tuple(map(printable, warnings))


def _encryption(rule: Rule, fields: list[_Field]) -> str:
    what = f"the schema's {rule.type} rule {rule.name!r} encrypts"
    if (rule.type or "").upper() != "ENCRYPT":
        return f"{what} whole messages, with all their fields. Headrace does not decrypt them"
    if rule.tags:
        tagged = [name for name, tags in fields if any(tag in tags for tag in rule.tags)]
        names = _listed(tagged) or f"the fields tagged {_listed(rule.tags)}"
    else:
        names = f"every string and bytes field among {_listed([name for name, _ in fields])}"
    return (
        f"{what} {names}. Headrace does not decrypt, so their features hold ciphertext "
        "unless `features.exclude` leaves them out"
    )


def _migration(rule: Rule, fields: list[_Field]) -> str:
    words = set(re.findall(r"\w+", rule.expr or ""))
    mentioned = _listed([name for name, _ in fields if name.rpartition(".")[2] in words])
    return (
        f"the schema's migration rule {rule.name!r} converts between versions. Headrace does not run it, so "
        f"messages of other versions may give defaults or unconverted values for {mentioned or 'any field'}"
    )


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _fields(source: SchemaSource, schema_type: str | None) -> list[_Field]:
    if schema_type == "PROTOBUF":
        from headrace.decode.protobuf.descriptors import (
            tagged_fields,  # Other formats need not wait for the import.
        )

        return list(tagged_fields(source))
    texts = [source.text, *(text for _, text in source.references)]
    return [field for text in texts for field in _json_fields(json.loads(text))]


def _json_fields(node: Any) -> Iterator[_Field]:
    """Of an Avro schema or a JSON Schema."""
    if isinstance(node, dict):
        members = []
        if isinstance(fields := node.get("fields"), list):
            members = [(field.get("name"), field) for field in fields if isinstance(field, dict)]
        elif isinstance(properties := node.get("properties"), dict):
            members = [(name, field) for name, field in properties.items() if isinstance(field, dict)]
        for name, field in members:
            yield str(name), field[_TAGS] if isinstance(field.get(_TAGS), list) else []
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _json_fields(child)
