"""Works out a topic's format, framing, envelope, record type and key from a sample."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

from headrace.config import TopicConfig
from headrace.config.topic import Format
from headrace.decode.avro.schema import parse_schema
from headrace.decode.envelope.advice import envelope_warnings
from headrace.decode.format import OtherTypeFault, SchemaSource
from headrace.decode.framing.advice import framed_bodies, guess_framing, possible_formats
from headrace.decode.framing.apicurio import HEADER_ID_BYTES
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.format import JsonFormat
from headrace.decode.keys import keys_as_values
from headrace.decode.protobuf.descriptors import ProtoFiles
from headrace.decode.types import Named
from headrace.errors import Fault, Reason, SchemaError
from headrace.features.feature import FeatureSet
from headrace.init import schemas
from headrace.init.entry import Entry, Note, Settings
from headrace.init.suggest import suggestions
from headrace.init.trial import Trial, Trials
from headrace.messages import Messages
from headrace.text import counted

FileNamer = Callable[[str, str], str]
"""Gives a free file name, from a topic's name and a suffix."""

_MOST_FRAMINGS = 2
_LEAST_SHARE = 0.95
"""Of the messages. It leaves room for a few bad ones."""
_SYNTAX_REASONS = (Reason.MALFORMED, Reason.TRUNCATED, Reason.TRAILING_BYTES)
_CONNECT_ANNOTATIONS = ('"connect.name"', '"connect.index"')
_REGISTRY_FORMATS: tuple[Format, ...] = ("avro", "protobuf", "json")
_CONFLUENT: Settings = {"framing": "confluent"}
_NO_FRAMING: Settings = {"framing": "none"}


def detect(trials: Trials, file_name: FileNamer) -> Entry:
    return _Detector(trials, file_name).entry()


class _Detector:
    def __init__(self, trials: Trials, file_name: FileNamer) -> None:
        self._trials, self._sample, self._file_name = trials, trials.sample, file_name
        self._notes: list[Note] = []

    def entry(self) -> Entry:
        if not self._sample:
            return self._without_messages()
        framings = _likely_framings(self._sample)
        tried = self._until_one_fits(each for framing in framings for each in self._value_trials(framing))
        best = max(tried, key=lambda each: len(each.good), default=None)
        if best is None or not best.is_proof:
            return self._undecided(framings[0], tried)
        if "schema" in best.settings:
            source = counted(len(self._sample), "message")
            text = f"{best.settings['schema']} is inferred from {source}. Edit it before the first run."
            self._notes.append(Note(text))
        best = self._with_key(self._with_one_type(self._with_envelope(best)))
        if best.settings.get("apicurio", {}).get("id_bytes") == HEADER_ID_BYTES:
            self._notes.append(Note("An id does not reveal its `id_kind`. Check it against the producers'."))
        return Entry(best.settings, best.files, self._notes + suggestions(self._trials, best))

    def _until_one_fits(self, trials: Iterable[Trial]) -> list[Trial]:
        tried = []
        for trial in trials:
            tried.append(trial)
            if len(trial.good) >= _LEAST_SHARE * len(self._sample):
                break
        return tried

    def _value_trials(self, framing: Settings) -> Iterator[Trial]:
        """The likeliest first, since it wins a tie."""
        config = _framed(framing)
        bodies = framed_bodies(self._sample, config)
        if not bodies or not self._trials.can_look_up(config.framing) or config.framing == "single-object":
            return
        if config.framing == "container":
            yield self._trials.run(_settings("avro", framing))
        elif config.uses_registry:
            for format in possible_formats(bodies, config):
                yield self._trials.run(_settings(format, framing))
            # Apicurio's 4-byte ids look like Confluent's, and may be global ones.
            if config.framing == "confluent" and "avro" in possible_formats(bodies, config):
                yield self._trials.run(
                    _settings("avro", {"framing": "apicurio", "apicurio": {"id_kind": "global"}})
                )
        elif possible_formats(bodies, config) == ("json",):
            yield from self._json_trials(_settings("json", framing), bodies)
        else:
            yield from self._example_trials(_settings("example", framing), bodies)
            yield from self._with_schema(_settings("json", framing), schemas.json_schema(bodies))

    def _json_trials(self, settings: Settings, bodies: list[bytes]) -> Iterator[Trial]:
        """An envelope that is proved wins, though the whole of each message would decode as well."""
        if envelope := _envelope(_framed(settings), FeatureSet(()), self._sample):
            wrapped = settings | {"envelope": envelope}
            rows = schemas.json_schema(schemas.changed_rows(bodies)) if envelope == "debezium" else None
            trial = next(self._with_schema(wrapped, rows), None) or self._trials.run(wrapped)
            if trial.is_proof:
                yield trial
                return
        yield from self._with_schema(settings, schemas.json_schema(bodies))

    def _example_trials(self, settings: Settings, bodies: list[bytes]) -> Iterator[Trial]:
        trial = self._trials.run(settings)
        keys = schemas.example_keys(bodies) if 0 < len(trial.good) < len(self._sample) else None
        yield max(
            [trial, *self._with_schema(settings, keys, ".schema.yaml")], key=lambda each: len(each.good)
        )

    def _with_schema(
        self, settings: Settings, text: str | None, suffix: str = ".schema.json"
    ) -> Iterator[Trial]:
        if text is not None:
            name = self._file_name(self._trials.topic, suffix)
            yield self._trials.run(settings | {"schema": name}, {name: text})

    def _with_envelope(self, trial: Trial) -> Trial:
        """For messages that name their schemas. Those of plain JSON have been looked at already."""
        config = _framed(trial.settings)
        if not config.uses_registry and config.framing != "container":
            return trial
        assert trial.decoded is not None
        envelope = _envelope(config, trial.decoded.batch.features, trial.good)
        texts = [source.text for source in self._trials.writers(trial)]
        if envelope is None and any(each in text for each in _CONNECT_ANNOTATIONS for text in texts):
            envelope = "connect"
        wrapped = envelope and self._trials.run(trial.settings | {"envelope": envelope})
        return wrapped if wrapped and wrapped.is_proof else trial

    def _with_one_type(self, trial: Trial) -> Trial:
        """Left alone, `run` would stop at the first message of a second type."""
        assert trial.decoded is not None
        if not any(isinstance(fault, OtherTypeFault) for fault in trial.decoded.faults.values()):
            return trial
        format, counts, texts = trial.settings["format"], Counter[str](), {}
        for source, count in self._trials.writers(trial).items():
            with suppress(SchemaError, Fault):
                if name := _type_name(format, source):
                    counts[name] += count
                    texts[name] = source.text
        settings = trial.settings | {"other_types": "dead-letter"}
        tried: list[Trial] = []
        for name, _ in counts.most_common(1):
            if format == "json":  # `message_type` names no JSON Schema.
                tried += self._with_schema(settings, texts[name])
            else:
                tried.append(self._trials.run(settings | {"message_type": name}))
        listed = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common())
        text = (
            f"The sample has several types of record{f': {listed}' if listed else ''}. A dataset holds one, "
            f"which `{'schema' if format == 'json' else 'message_type'}` chooses. "
            "With `other_types: skip` the others are dropped, and not kept as dead letters."
        )
        self._notes.append(Note(text))
        return max([*tried, self._trials.run(settings, trial.files)], key=lambda each: len(each.good))

    def _with_key(self, trial: Trial) -> Trial:
        """A bad key makes its message bad, so keys are decoded only if next to none is."""
        keys = keys_as_values(trial.good)
        if all(keys.is_tombstone):
            return trial
        for key, files in self._key_settings(trial, keys[~keys.is_tombstone]):
            keyed = self._trials.run(trial.settings | key, trial.files | files)
            if len(keyed.good) >= _LEAST_SHARE * len(trial.good):
                return keyed
        text = "The keys are left out, since they cannot be decoded as they are. Set `key` for that"
        self._notes.append(Note(f"{text}, or list `key` in features.metadata to store their bytes."))
        return trial

    def _key_settings(self, trial: Trial, keys: Messages) -> Iterator[tuple[Settings, dict[str, str]]]:
        values: Settings = {
            key: trial.settings[key] for key in ("framing", "apicurio") if key in trial.settings
        }
        # The guess sees no header of a key, so the framings that may have one are tried as well.
        framings: list[Settings] = [values, _CONFLUENT, *_likely_framings(keys, "key")]
        for framing in (each for index, each in enumerate(framings) if each not in framings[:index]):
            config = _framed(framing, "key")
            # Keys have no `apicurio` settings of their own.
            fits = framing.get("apicurio") in (None, values.get("apicurio"))
            if not (fits and config.uses_registry and self._trials.can_look_up(config.framing)):
                continue
            if 2 * len(bodies := framed_bodies(keys, config)) > len(keys):
                own = {} if framing == values else {"framing": config.framing}
                yield from (
                    ({"key": {"format": each, **own}}, {}) for each in possible_formats(bodies, config)
                )
        bodies = [each or b"" for each in keys.values]
        if possible_formats(bodies, _framed(_NO_FRAMING)) == ("json",):
            key, name = {"format": "json", **_NO_FRAMING}, self._file_name(self._trials.topic, ".key.json")
            if "envelope" in trial.settings and _envelope(_framed(key, "key"), FeatureSet(()), keys):
                yield {"key": key}, {}
            elif text := schemas.json_schema(bodies):
                yield {"key": key | {"schema": name}}, {name: text}
        if _mostly(_is_text, bodies):
            yield {"key": {"format": "string"}}, {}

    def _without_messages(self) -> Entry:
        """The subject's latest schema tells the format, if there is one."""
        for format in _REGISTRY_FORMATS if self._trials.has_registry else ():
            trial = self._trials.run(_settings(format, _CONFLUENT))
            if trial.decoded is not None:
                note = Note("There is no message yet, so these settings go by the registry's schema alone.")
                return Entry(self._with_envelope(trial).settings, notes=[note], is_guess=True)
        usual = ("avro", _CONFLUENT) if self._trials.has_registry else ("json", _NO_FRAMING)
        text = (
            "There is no message yet, so `format` and `framing` are a guess. Check them when some have come."
        )
        return Entry(_settings(*usual), notes=[Note(text)], is_guess=True)

    def _undecided(self, framing: Settings, tried: list[Trial]) -> Entry:
        """The likeliest settings, with what is needed to complete them."""
        config = _framed(framing)
        bodies = framed_bodies(self._sample, config)
        format = _likely_format(bodies, config)
        best = max(tried, key=lambda each: len(each.good), default=None)
        suggested = None
        if not self._trials.can_look_up(config.framing):
            text = (
                "The messages name their schemas in a registry. Delete this config and run `headrace init` "
                "again with --registry URL, or set schema_registry.url and check `format`."
            )
        elif best is not None and best.good:
            share = f"{len(best.good):,} of {counted(len(self._sample), 'sampled message')}"
            note = Note(f"These settings decode only {share}. One fault is {best.problem}.", is_needed=True)
            return Entry(best.settings, best.files, [note])
        elif config.uses_registry:
            where = "AWS Glue's registry" if config.framing == "glue" else "a registry"
            problem = next((each.problem for each in tried if each.settings["format"] == format), "")
            text = f"The messages seem to name their schemas in {where}, but none can be decoded: {problem}."
        elif format == "json" and (fault := self._json_syntax_fault(framing)):
            text = (
                f"The messages look like JSON, but are not: {fault}. Their producer must write JSON in UTF-8."
            )
        elif format == "json":
            cause = f"none can be decoded ({best.problem})" if best else "they show no field's type"
            text = f"The messages look like JSON, but {cause}. Describe them with a JSON Schema."
            suggested = {"schema": "schema.json"}
        elif _mostly(_is_text, bodies):
            text = "The messages are text, but not JSON, and Headrace cannot read them. Remove this topic."
        elif format == "protobuf":
            text = (
                "The messages carry no schema, and look like Protobuf. Name the descriptor set that "
                "`protoc --include_imports --descriptor_set_out` writes, and the type."
            )
            suggested = {"schema": "types.binpb", "message_type": "package.Type"}
        else:
            text = "The messages carry no schema, and may be Avro. Name the file that they were written with."
            suggested = {"schema": "writer.avsc"}
        return Entry(_settings(format, framing), notes=[Note(text, suggested, is_needed=True)])

    def _json_syntax_fault(self, framing: Settings) -> Fault | None:
        """Set if most messages would be bad under any schema."""
        any_value = JsonFormat(_framed(framing))
        faults = []
        for body in (bodies := framed_bodies(self._sample, _framed(framing))):
            try:
                any_value.infer(None, body)
            except Fault as fault:
                faults += [fault] if fault.reason in _SYNTAX_REASONS else []
        return faults[0] if 2 * len(faults) > len(bodies) else None


def _settings(format: str, framing: Settings) -> Settings:
    return {"format": format, **framing, "evolve": True}


def _framed(settings: Settings, part: str = "value") -> TopicConfig:
    """Enough to take the framing off, though it may not be valid."""
    ids = TopicConfig().apicurio.model_copy(update=settings.get("apicurio", {}))
    # With JSON as the present format, the advice offers every binary one.
    blank = TopicConfig() if part == "value" else TopicConfig.model_validate({"key": {}}).for_keys()
    assert blank is not None
    return blank.model_copy(
        update={"format": settings.get("format", "json"), "framing": settings["framing"], "apicurio": ids}
    )


def _likely_framings(messages: Messages, part: str = "value") -> list[Settings]:
    """Bodies with no framing can start like any of the others, so `none` is always among them."""
    config = _framed(_CONFLUENT, part)
    # The guess would take the header that names a value's schema for the key's.
    headers = messages.headers.tolist() if part == "value" else [None] * len(messages)
    pairs = zip(messages.values, headers, strict=True)
    guesses = Counter(guess_framing(value or b"", each, config) for value, each in pairs)
    framings: list[Settings] = []
    for guess, _ in guesses.most_common(_MOST_FRAMINGS):
        ids = dict(guess.apicurio)
        if ids.get("id_in") == "value":  # Apicurio 2, which writes 8 bytes, writes global ids by default.
            framings.append({"framing": guess.framing, "apicurio": ids | {"id_kind": "global"}})
        framings.append({"framing": guess.framing} | ({"apicurio": ids} if ids else {}))
    return framings if _NO_FRAMING in framings else [*framings, _NO_FRAMING]


def _likely_format(bodies: list[bytes], config: TopicConfig) -> Format:
    """Where no schema can be had. Avro seldom parses as Protobuf's fields."""
    if not bodies or len(formats := possible_formats(bodies, config)) == 1:
        return formats[0] if bodies else "avro"
    if config.uses_registry:
        bodies = [body[1:] for body in bodies]  # The index of the type, if that is the file's first.
    return "protobuf" if _mostly(_is_protobuf, bodies) else "avro"


def _envelope(config: TopicConfig, features: FeatureSet, messages: Messages) -> str | None:
    advice = " ".join(envelope_warnings(config, features, messages))
    return next((each for each in ("debezium", "connect") if f"`envelope: {each}`" in advice), None)


def _type_name(format: str, source: SchemaSource) -> str:
    if format == "protobuf":
        return str(ProtoFiles.from_source(source).by_indexes(source.message_indexes or (0,)).full_name)
    schema = parse_schema(source) if format == "avro" else SchemaDocuments.from_source(source).parse()
    return schema.full_name if isinstance(schema, Named) else ""


def _mostly(holds: Callable[[bytes], bool], bodies: list[bytes]) -> bool:
    return sum(map(holds, bodies)) >= _LEAST_SHARE * len(bodies)


def _is_text(body: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return body.decode().rstrip("\r\n").replace("\t", " ").isprintable()
    return False


def _is_protobuf(body: bytes) -> bool:
    with suppress(DecodeError):
        Empty.FromString(body)
        return True
    return False
