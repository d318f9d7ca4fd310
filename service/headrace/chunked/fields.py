"""Questions about a protobuf field that both splitting and merging ask."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor

# Which member of FieldIndex.MapKey holds a key of each type.
_KEY_MEMBERS = {
    FieldDescriptor.CPPTYPE_STRING: "s",
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    FieldDescriptor.CPPTYPE_UINT32: "ui32",
    FieldDescriptor.CPPTYPE_UINT64: "ui64",
    FieldDescriptor.CPPTYPE_INT32: "i32",
    FieldDescriptor.CPPTYPE_INT64: "i64",
}


def is_repeated(field: Any) -> bool:
    # Protobuf 5 has only `label`, and protobuf 7 only `is_repeated`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def is_text_or_bytes(field: Any) -> bool:
    return bool(field.cpp_type == FieldDescriptor.CPPTYPE_STRING)


def map_value_field(field: Any) -> Any:
    return field.message_type.fields_by_name["value"]


def map_key_member(field: Any) -> str:
    return _KEY_MEMBERS[field.message_type.fields_by_name["key"].cpp_type]
