"""Checks one topic: its messages against its settings, and both against the dataset."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Literal

from headrace.check.findings import Finding, TopicSample, failure
from headrace.config import Config, OutputConfig, TopicConfig
from headrace.decode.advice import sample_warnings
from headrace.decode.finder import retry_pending
from headrace.decode.framing.advice import likely_framing
from headrace.decode.registry import Registry
from headrace.decode.topic import SchemaOutgrown, TopicDecoder
from headrace.errors import HeadraceError, Reason
from headrace.features.batch import Decoded
from headrace.features.feature import ReaderSchema
from headrace.features.splits import Splitter
from headrace.ingest.recovery import check_not_past_end
from headrace.ingest.sample import inference_sample, read_ranges
from headrace.kafka.cluster import Cluster, TopicMetadata, Watermarks
from headrace.kafka.epochs import LeaderEpochs, UnknownEpoch
from headrace.messages import Messages
from headrace.pipeline.policy import ErrorPolicy
from headrace.shards.log.partition import PartitionLog, logged_partitions
from headrace.shards.stores.location import open_store
from headrace.shards.writer.dataset import DatasetWriter
from headrace.text import counted

_PARTITIONS = 3
_OFFSETS = 100  # Enough for the pieces of the largest chunked message that the default limits allow.
_WELL_FRAMED = (Reason.INCOMPATIBLE_SCHEMA, Reason.OTHER_TYPE, Reason.FAILED_EXPRESSION)


def read_sample(
    properties: Mapping[str, str], topic: str, config: TopicConfig, watermarks: Mapping[int, Watermarks]
) -> Messages:
    """First the oldest messages, which a new dataset meets; then the newest, from today's writers."""
    if any(each.infers_schema for each in config.parts):
        return inference_sample(properties, topic, config, watermarks)
    fullest = sorted(watermarks, key=lambda each: watermarks[each].low - watermarks[each].high)[:_PARTITIONS]
    oldest, newest = {}, {}
    for partition in fullest:
        low, high = watermarks[partition]
        if config.start == "earliest":
            # A short partition is read in one piece, so that no chunked message falls between the two.
            oldest[partition] = (low, high if high - low <= 2 * _OFFSETS else low + _OFFSETS)
            low = oldest[partition][1]
        newest[partition] = (max(low, high - _OFFSETS), high)
    return Messages.concat(read_ranges(properties, topic, config, ranges) for ranges in (oldest, newest))


def check_dataset(
    output: OutputConfig, config: TopicConfig, cluster: Cluster, topic: TopicMetadata
) -> Iterator[Finding]:
    with closing(open_store(output.dataset_location(topic.name), output.options)) as store:
        newest = [PartitionLog(store, partition).newest() for partition in logged_partitions(store)]
    entries = [entry for entry in newest if entry is not None]
    if not entries:
        return
    offsets = cluster.offsets(topic)  # After the log, since writers go on.
    status: Literal["failed", "warning"] = "failed" if config.on_data_loss == "stop" else "warning"
    behind = lost = 0
    for entry in entries:
        if entry.partition not in offsets.watermarks or topic.replaces(entry.topic_id):
            raise HeadraceError(
                f"{store.location} was written from another topic of this name: it was deleted and made "
                "again, or this is another cluster. Write to a new output.path"
            )
        marks, cut = offsets.watermarks[entry.partition], None
        with suppress(UnknownEpoch):
            cut = cluster.find_truncation(offsets, entry.partition, LeaderEpochs.of(entry.leader_epochs))
        if cut is not None:
            text = (
                f"Kafka truncated partition {entry.partition} at offset {cut}, and the dataset has reached "
                f"{entry.next_offset}; see on_data_loss"
            )
            yield Finding(status, topic.name, text)
            behind += max(0, marks.high - cut)
        elif entry.next_offset >= 0:  # Otherwise `run` finds the partition's start again.
            check_not_past_end(f"partition {entry.partition}", entry.next_offset, marks)
            behind += marks.high - entry.next_offset
            lost += max(0, marks.low - entry.needed_offset)
    if lost:
        text = f"retention removed {counted(lost, 'offset')} that the dataset still needed; see on_data_loss"
        yield Finding(status, topic.name, text)
    else:
        yield Finding("ok", topic.name, f"the dataset is {counted(behind, 'offset')} behind the topic")


class TopicCheck:
    """Iterate it for the findings. With no `output`, no dataset is looked at."""

    def __init__(
        self,
        config: Config,
        name: str,
        cluster: Cluster,
        registry: Registry | None,
        output: OutputConfig | None,
    ) -> None:
        self._name, self._config, self._properties = name, config.topic(name), config.kafka
        self._cluster, self._registry, self._output = cluster, registry, output

    def __iter__(self) -> Iterator[Finding | TopicSample]:
        try:
            yield from self._findings()
        except HeadraceError as error:
            yield failure(self._name, error)

    def _findings(self) -> Iterator[Finding | TopicSample]:
        topic = self._cluster.topic(self._name)
        watermarks = self._cluster.watermarks(self._name, topic.partitions)
        offsets = sum(high - low for low, high in watermarks.values())
        yield Finding(
            "ok", self._name, f"{counted(offsets, 'offset')} in {counted(len(watermarks), 'partition')}"
        )
        if self._output is not None:
            yield from check_dataset(self._output, self._config, self._cluster, topic)

        sample = read_sample(self._properties, self._name, self._config, watermarks)
        decoder = TopicDecoder(self._name, self._config, self._registry, may_extend=True)
        decoded = retry_pending(partial(self._decode, decoder, sample))
        if decoder.reader is None and not len(sample):
            yield Finding(
                "warning", self._name, "no schema and no message yet, so its features are not known"
            )
        else:
            if decoder.reader is not None:
                # First, or a long table would push the warnings out of sight.
                yield TopicSample(decoded.batch)
            yield from self._decoding_findings(decoded)
            yield from self._step_findings(decoded)
        advice = sample_warnings(decoder, decoded.messages)
        for warning in [*decoder.warnings, *_dropped_fields(decoder), *advice]:
            yield Finding("warning", self._name, warning)

    def _decode(self, decoder: TopicDecoder, sample: Messages) -> Decoded:
        if decoder.reader is None and (reader := self._choose_reader(decoder, sample)):
            decoder.adopt(reader)
            if self._config.splits:
                Splitter(self._config.splits, reader.features)  # It refuses a feature that cannot serve.
        return decode_with_extensions(decoder, sample)

    def _choose_reader(self, decoder: TopicDecoder, sample: Messages) -> ReaderSchema | None:
        if self._output is None:
            return decoder.propose(None, sample)
        with closing(DatasetWriter(self._output, self._name, self._config, group="")) as writer:
            reader = decoder.propose(writer.pinned, sample)
            writer.check(reader)
        return reader

    def _decoding_findings(self, decoded: Decoded) -> Iterator[Finding]:
        """A failure is what would stop `run`. Each reason is shown once, at its first message."""
        messages, faults = decoded.messages, decoded.faults
        sampled = len(messages) - int(messages.is_tombstone.sum())
        if not sampled:
            yield Finding("warning", self._name, "there is no message to sample")
        elif len(faults) < sampled or all(fault.reason == Reason.OTHER_TYPE for fault in faults.values()):
            yield Finding(
                "ok",
                self._name,
                f"decoded {sampled - len(faults):,} of {counted(sampled, 'sampled message')}",
            )
        else:
            is_well_framed = all(fault.reason in _WELL_FRAMED for fault in faults.values())
            advice = "" if is_well_framed else f" {likely_framing(messages, self._config)}"
            yield Finding("failed", self._name, f"every sampled message is bad.{advice}")
        policy = ErrorPolicy(self._name, self._config)
        for reason in dict.fromkeys(fault.reason for fault in faults.values()):
            first, *others = (index for index, fault in faults.items() if fault.reason == reason)
            place = f"partition {messages.partitions[first]}, offset {messages.offsets[first]}"
            text = f"{place}{f' and {len(others):,} more' if others else ''}: {faults[first]}"
            yield Finding("failed" if policy.action(reason) == "stop" else "warning", self._name, text)

    def _step_findings(self, decoded: Decoded) -> Iterator[Finding]:
        config, kept = self._config, len(decoded.batch)
        if (config.where or config.sample) and (rows := kept + sum(map(len, decoded.dropped.values()))):
            dropped = " and ".join(f"`{step}` drops {len(each):,}" for step, each in decoded.dropped.items())
            text = f"keeps {kept:,} of {counted(rows, 'sampled row')} ({kept / rows:.0%})"
            yield Finding("ok" if kept else "warning", self._name, text + (dropped and f": {dropped}"))
        if fallbacks := len(decoded.fallback_times_ms()):
            text = (
                f"time: in {fallbacks:,} of {counted(kept, 'sampled row')}, {config.time} is null, or is "
                "before 1971 or after 2199, so they would take Kafka's time"
            )
            yield Finding("failed" if fallbacks == kept else "warning", self._name, text)


def decode_with_extensions(decoder: TopicDecoder, sample: Messages) -> Decoded:
    """Extend the reader as `run` would, though only in memory, and then decode under the last one."""
    done = 0
    while decoder.config.evolve and done < len(sample):
        try:
            done += len(decoder.decode(sample[done:]).messages)
        except SchemaOutgrown as outgrown:
            decoder.adopt(outgrown.proposed)
    return decoder.decode(sample)


def _dropped_fields(decoder: TopicDecoder) -> list[str]:
    return [
        f"schema {writer.id} has fields the reader lacks: {', '.join(sorted(writer.dropped_fields))}"
        for writer in decoder.writers()
        if writer.dropped_fields
    ]
