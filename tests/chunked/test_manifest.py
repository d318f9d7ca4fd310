import pytest

from headrace.chunked.manifest import ParsedSizeEstimator, split_body
from headrace.chunked.protos import Manifest
from tests.chunked.kafka_log import as_group, assemble, group
from tests.chunked.samples import Everything, build, canonical, plain, random_message

pytestmark = pytest.mark.kernels

VALUE = bytes(range(25))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            lambda m: m.metadata.message.chunked_fields.add(message={"chunk_index": 0}),
            "chunk 0 is used twice",
        ),
        (lambda m: m.metadata.message.chunked_fields.pop(), "chunk 1 is never used"),
        (lambda m: m.metadata.chunks.add(size=1), "sizes do not add up"),
        (lambda m: m.ClearField("descriptors"), "lack its message type"),
        (lambda m: setattr(m, "descriptors", bytes(5 * 2**20)), "over-limit: the manifest passes"),
    ],
)
def test_a_bad_manifest_is_named(change, complaint):
    *chunks, encoded = split_body(Everything(one_bool=True, blob=VALUE), 10)
    change(manifest := Manifest.FromString(encoded))
    assert complaint in assemble(as_group(chunks, manifest.SerializeToString())).bad[0]


def room_inside(message):
    """The same estimate, from the parsed message."""
    total = 0
    for field, content in message.ListFields():
        if field.message_type is None:
            continue
        inner = [content] if hasattr(content, "ListFields") else list(content)
        if field.message_type.GetOptions().map_entry:
            total += len(content) * (32 + 16 * 2)
            inner = [value for value in content.values() if hasattr(value, "ListFields")]
        total += sum(32 + 16 * len(each.DESCRIPTOR.fields) + room_inside(each) for each in inner)
    return total


def test_the_estimate_counts_every_message_that_the_library_finds():
    estimator = ParsedSizeEstimator(Everything.DESCRIPTOR)
    for seed in range(25):
        message = random_message(Everything, seed)
        assert estimator.estimate(canonical(message), "Everything") == room_inside(message)


def test_a_small_group_of_a_wide_type_is_refused_before_it_is_parsed():
    fields = " ".join(plain(f"f{number}", number, "double") for number in range(2, 4000))
    wide = build("proto2", f'message_type {{ name: "W" {plain("more", 1, "repeated W")} {fields} }}')["W"]
    manifest = Manifest.FromString(split_body(wide(), 10)[-1])
    chunk = b"\x0a\x00" * 10_000
    manifest.metadata.chunks[0].size = len(chunk)
    fault = assemble(as_group([chunk], manifest.SerializeToString())).bad[0]
    assert fault == "over-limit: merging the chunks would pass limits.decoded_size (256 MiB)"


def test_paths_count_against_the_limit_too():
    manifest = Manifest.FromString(split_body(Everything(), 10)[-1])
    manifest.metadata.message.chunked_fields.add(field_tag=[{"field": 1}] * 50)
    sent = as_group([], manifest.SerializeToString())
    assert "over-limit" in assemble(sent, limits={"decoded_size": "16KiB"}).bad[0]


def test_a_type_that_the_library_cannot_use_is_a_bad_message():
    odd = build("proto2", f'message_type {{ name: "Odd" {plain("MergeFromString", 1, "bytes")} }}')["Odd"]
    assert "the manifest's type cannot be used" in assemble(group(odd(), "g", 10**4)).bad[0]
