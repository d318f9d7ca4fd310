"""Encodes lines of JSON as Protobuf, Example or JSON bodies."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

from google.protobuf import json_format, message_factory
from google.protobuf.message import EncodeError, Message
from pydantic import ByteSize

from headrace.config import Limits, TopicConfig
from headrace.decode.example.format import ExampleFormat, ExampleReader
from headrace.decode.example.message import LIST_NAMES, example_class
from headrace.decode.format import Bodies, SchemaSource
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.format import JsonFormat, JsonReader
from headrace.decode.protobuf.format import ProtobufFormat, ProtobufReader
from headrace.decode.types import Array, Untyped, branch_types
from headrace.errors import ConfigError, Fault, Reason, SchemaError
from headrace.features.batch import Layout
from headrace.features.feature import DType
from headrace.produce.avro_json import quoted_number, translating_json_errors

_JSON_TYPES: dict[DType, set[type]] = {
    DType.BYTES: {str},
    DType.INT64: {int, bool},
    DType.FLOAT32: {int, float, Decimal},
}
_ANY_JSON = SchemaDocuments(is_avro=False, text="{}")
_CONVERTERS: dict[DType, Any] = {DType.BYTES: str.encode, DType.INT64: int, DType.FLOAT32: float}


@dataclass(frozen=True)
class LineEncoder:
    encode: Callable[[Sequence[bytes]], Iterator[bytes]]
    """Gives each line's body in turn, and raises Fault at a bad line."""
    message: Callable[[], Message] = Message
    """Makes an empty message of the topic's type, unless the format is JSON."""
    source: SchemaSource | None = None
    schema_type: str = "PROTOBUF"
    takes_arrays: bool = False
    """Whether the schema is for arrays, so that a file with only one is a record and not a list of them."""


def line_encoder(config: TopicConfig, latest: SchemaSource | None) -> LineEncoder:
    """`latest` is the subject's latest schema, which serves where the config has none."""
    if config.format == "json" and not config.schema_paths and not config.uses_registry:
        return replace(_for_json(JsonReader(_ANY_JSON)), source=None, takes_arrays=False)
    if config.format != "example" and not config.schema_paths and latest is None:
        raise ConfigError("set `schema`, since the registry has none for this topic")
    try:
        if config.format == "protobuf":
            protobuf = ProtobufFormat(config)
            return _for_protobuf(protobuf.configured() or protobuf.infer(latest, None))
        if config.format == "json":
            texts = JsonFormat(config)
            return _for_json(texts.configured() or texts.infer(latest, None))
        reader = ExampleFormat(config).configured()
    except (SchemaError, Fault) as error:
        raise ConfigError(f"the schema cannot be used: {error}") from None
    if reader is None:
        return LineEncoder(partial(map, partial(_encode_example, {})), example_class())
    return _for_example(reader)


def _for_example(reader: ExampleReader) -> LineEncoder:
    dtypes = {key.name: key.dtype for key in reader.keys}
    decoder = reader.decoder(Layout(reader.features), Limits(decoded_size=ByteSize(sys.maxsize)), False)

    def encode(line: bytes) -> bytes:
        body = _encode_example(dtypes, line)
        if faults := decoder.decode(Bodies.join([body]), [decoder.compile(None)]).faults:
            raise faults[0]
        return body

    return LineEncoder(partial(map, encode), example_class())


def _for_json(reader: JsonReader) -> LineEncoder:
    def encode(lines: Sequence[bytes]) -> Iterator[bytes]:
        return map(bytes.strip, reader.checked(lines))

    schema_type = "AVRO" if reader.documents.is_avro else "JSON"
    takes_arrays = any(isinstance(each, Array | Untyped) for each in branch_types(reader.documents.parse()))
    return LineEncoder(encode, Message, reader.documents.source, schema_type, takes_arrays)


def _for_protobuf(reader: ProtobufReader) -> LineEncoder:
    message_class = message_factory.GetMessageClass(reader.message_type)
    source = reader.files.source(reader.message_type)

    def encode(line: bytes) -> bytes:
        return _encode_message(message_class(), _parse_object(line))

    return LineEncoder(partial(map, encode), message_class, source)


def parse_line(line: bytes) -> Any:
    """NaN and the infinities are Decimals: protobuf refuses them as floats, and would take them as text."""
    with translating_json_errors():
        return json.loads(line.decode(), parse_constant=Decimal)


def _parse_object(line: bytes) -> dict[str, Any]:
    document = parse_line(line)
    if not isinstance(document, dict):
        raise Fault(Reason.WRONG_TYPE, "the record is not a JSON object")
    return document


def _encode_message(message: Any, document: Any) -> bytes:
    try:
        json_format.ParseDict(document, message, descriptor_pool=message.DESCRIPTOR.file.pool)
        return bytes(message.SerializeToString())
    except (
        json_format.ParseError,
        EncodeError,
        TypeError,
        ValueError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise Fault(Reason.WRONG_TYPE, " ".join(str(error).split())) from None


def _encode_example(dtypes: dict[str, DType], line: bytes) -> bytes:
    """A line gives each key's value or values, or else is an Example in Protobuf's JSON mapping."""
    document = _parse_object(line)
    example: Any = example_class()()
    if isinstance(document.get("features"), dict):
        return _encode_message(example, document)
    for name, given in document.items():
        if given is not None:
            try:
                _fill(example.features.feature[name], name, given, dtypes.get(name))
            except UnicodeError:
                raise Fault(Reason.WRONG_TYPE, f"{name!a} has half a surrogate pair") from None
    return bytes(example.SerializeToString(deterministic=True))


def _unquoted(value: Any, dtype: DType) -> Any:
    with suppress(ValueError, ArithmeticError):
        if isinstance(value, str) and (number := quoted_number(value)) is not None:
            return int(value) if dtype == DType.INT64 else number
    return value


def _fill(feature: Any, name: str, given: Any, declared: DType | None) -> None:
    values = given if isinstance(given, list) else [given]
    if declared in (DType.INT64, DType.FLOAT32):
        values = [_unquoted(each, declared) for each in values]
    choices = [declared] if declared else list(_JSON_TYPES)
    dtype = next((each for each in choices if _JSON_TYPES[each].issuperset(map(type, values))), None)
    if dtype is None:
        raise Fault(Reason.WRONG_TYPE, f"{name} does not hold {' or '.join(choices)} values alone")
    if not values and not declared:
        return
    try:
        getattr(feature, LIST_NAMES[dtype]).SetInParent()
        getattr(feature, LIST_NAMES[dtype]).value.extend(list(map(_CONVERTERS[dtype], values)))
    except UnicodeError:
        raise
    except (ValueError, OverflowError):
        raise Fault(Reason.WRONG_TYPE, f"{name} holds a number that is too large for {dtype}") from None
