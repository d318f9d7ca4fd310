import json

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import SerializationContext

from tests.decode.avro.generate import encode, record
from tests.decode.framed import CODECS, FEATURES, FORMS, ROWS, SCHEMA, Framer, container, single_object
from tests.decode.support import decode, decoder_for, messages, prefixed, reasons, save

pytestmark = pytest.mark.kernels


@pytest.fixture
def decode_as(registry, tmp_path):
    def run(form, *values):
        return decode(messages(*values), registry, schema=save(tmp_path, SCHEMA), **FORMS[form])

    return run


@pytest.mark.parametrize("form", FORMS)
def test_good_messages_tombstones_and_bad_ones(form, registry, decode_as):
    first, second = (Framer(registry).frame(form, row) for row in ROWS)
    cut = first[0][:-1], first[1]
    decoded = decode_as(form, first, None, cut, (b"", first[1]), second)
    assert list(decoded.batch.rows()) == FEATURES
    assert decoded.row_messages.tolist() == [0, 4]
    assert decoded.messages.is_tombstone.nonzero()[0].tolist() == [1]
    assert reasons(decoded) == {2: "truncated", 3: "truncated"}


@pytest.mark.parametrize(
    "form", ["confluent", "apicurio-4", "apicurio-header", "single-object", "container-null"]
)
def test_a_framing_is_never_guessed(form, registry, decode_as):
    other = Framer(registry).frame("container-null" if form != "container-null" else "confluent", ROWS[0])
    assert reasons(decode_as(form, other)) == {0: "wrong-framing"}


def test_confluents_forms_mix_in_order(registry, decode_as):
    forms = [form for form in FORMS if form.startswith("confluent")] * 2
    sent = [Framer(registry).frame(form, ROWS[0] | {"id": index}) for index, form in enumerate(forms)]
    assert decode_as("confluent", *sent).batch["id"].to_list() == list(range(len(forms)))


@pytest.mark.parametrize("options", [{}, {"schema.id.serializer": header_schema_id_serializer}])
@pytest.mark.parametrize(
    ("schema", "value", "row"), [(SCHEMA, ROWS[0], FEATURES[0]), ("bytes", b"\2raw", {"value": b"\2raw"})]
)
def test_confluents_own_serializer(registry, options, schema, value, row):
    serializer = AvroSerializer(SchemaRegistryClient(registry.properties), json.dumps(schema), conf=options)
    context = SerializationContext("events", "value", [])
    sent = messages((serializer(value, context), context.headers))
    assert list(decode(sent, registry).batch.rows()) == [row]


@pytest.mark.parametrize("codec", CODECS)
def test_a_container_holds_any_number_of_records(codec, decode_as):
    many = container(SCHEMA, ROWS * 50, codec, sync_interval=100)
    decoded = decode_as(
        "container-null", container(SCHEMA, [], codec), many, container(SCHEMA, ROWS[:1], codec)
    )
    assert list(decoded.batch.rows()) == FEATURES * 50 + FEATURES[:1]
    assert decoded.row_messages.tolist() == [1] * 100 + [2]
    assert not decoded.faults


def test_one_bad_record_makes_its_whole_container_bad(decode_as):
    good = container(SCHEMA, ROWS)
    body = encode(SCHEMA, ROWS[1])
    bad = good.replace(body + good[-16:], body[:1] + b"\6" + body[2:] + good[-16:])
    decoded = decode_as("container-null", bad, good)
    assert (reasons(decoded), list(decoded.batch.rows())) == ({0: "bad-index"}, FEATURES)


def test_single_objects_of_several_versions_from_a_folder(tmp_path):
    old, new = record(id="int"), record(id="long", zone=("string", "none"))
    save(tmp_path, old, "1.avsc"), save(tmp_path, new, "2.avsc")
    stranger = single_object(record(other="int"), {"other": 1})
    sent = messages(single_object(new, {"id": 1, "zone": "a"}), stranger, single_object(old, {"id": 2}))
    decoded = decode(sent, framing="single-object", schema=tmp_path)
    assert list(decoded.batch.rows()) == [{"id": 1, "zone": b"a"}, {"id": 2, "zone": b"none"}]
    assert reasons(decoded) == {1: "unknown-schema"}


def test_schema_files_refer_to_each_other_in_any_order(tmp_path):
    paths = [
        save(tmp_path, record("Car", engine="Engine"), "a.avsc"),
        save(tmp_path, record("Engine", rpm="int"), "b.avsc"),
    ]
    for schema in (paths, paths[::-1], tmp_path):
        assert list(decode(messages(b"\4"), framing="none", schema=schema).batch.rows()) == [
            {"engine.rpm": 2}
        ]


def test_a_schema_file_saved_on_windows(tmp_path):
    path = tmp_path / "trip.avsc"
    path.write_text("\n" + json.dumps(SCHEMA, indent=2) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert (
        list(decode(messages(encode(SCHEMA, ROWS[0])), framing="none", schema=path).batch.rows())
        == FEATURES[:1]
    )


def test_a_message_past_the_size_limit(registry):
    schema_id = registry.register("events-value", '"string"')
    sent = messages(*(prefixed(schema_id, encode("string", "x" * size)) for size in (2000, 10)))
    decoded = decoder_for(None, registry, limits={"message_size": "1KiB"}).decode(sent)
    assert [str(fault) for fault in decoded.faults.values()] == [
        "over-limit: it is larger than limits.message_size, 1 KiB"
    ]
    assert decoded.row_messages.tolist() == [1]
