// What the page shows of a topic, besides its features.

/** [figure, note]. A partition whose end the broker has not given lately adds nothing that is known. */
function waiting(partitions) {
  const known = partitions.filter((each) => each.is_lag_known);
  const [lag, all] = [sum(known, (each) => each.lag), counted(partitions.length, "partition")];
  if (!partitions.length) return [UNKNOWN, "no partition is assigned"];
  if (known.length === partitions.length) return [short(lag), `on ${all}`];
  const note = `no end offset for ${whole(partitions.length - known.length)} of ${all}`;
  return [lag ? `≥ ${short(lag)}` : UNKNOWN, note];
}

const badTotal = (topic) => sum(Object.values(topic.bad_messages), Number);
const knownLag = (partition) => (partition.is_lag_known ? partition.lag : 0);
const lastSeenColumn = (key, now) => ["Last seen", "number.muted", (row) => `${duration(now - row[key])} ago`];

/** What is not yet committed, on one scale for all of a topic's partitions. */
function backlogBar(partition, longest) {
  const parts = { open: partition.read_offset - partition.committed_offset, waiting: knownLag(partition) };
  const pieces = Object.entries(parts).filter(([, size]) => size > 0).map(([name, size]) => {
    const piece = element(`i.${name}`);
    piece.style.width = `${(100 * size) / longest}%`;
    return piece;
  });
  return element("div.bar", ...pieces);
}

/** A partition that has yet to read its log reports 0, and no end. */
function committedOffset({ committed_offset, end_offset }) {
  return committed_offset || end_offset !== null ? whole(committed_offset) : UNKNOWN;
}

function partitionsCard({ partitions }) {
  const longest = Math.max(1, ...partitions.map((each) => each.read_offset - each.committed_offset + knownLag(each)));
  const body = table(partitions, "None is assigned to this replica.", [
    ["#", "brief", (each) => each.index],
    ["Committed offset", "number", committedOffset],
    ["Open", "number", (each) => whole(each.uncommitted_records)],
    ["Waiting", "number", (each) => (each.is_lag_known ? whole(each.lag) : UNKNOWN)],
    ["", "rest", (each) => backlogBar(each, longest)],
  ]);
  const key = (name, words) => element("span", element(`i.${name}`), words);
  return card("Partitions", body, key("open", "read, not committed"), key("waiting", "waiting in Kafka"));
}

function writerVerdict({ problem, dropped_fields, other_type }) {
  if (other_type) return element("span.tag.notice", "another type");
  if (problem) return element("span", element("span.tag.failing", "unreadable"), ` ${problem}`);
  if (dropped_fields) return element("span", element("span.tag.notice", "leaves out"), ` ${dropped_fields}`);
  return element("span.tag.healthy", "read in full");
}

function schemasCard(topic, { now }) {
  const body = table(topic.writers, "No writer schema seen yet.", [
    ["Writer", "brief", (each) => element("code", each.id)],
    ["Fields", "rest", writerVerdict],
    lastSeenColumn("seen_at", now),
  ]);
  return card("Schemas", body);
}

function stepsCard({ steps, records }) {
  if (!steps.length) return null;
  const all = records + sum(steps, (each) => (each.name === "time" ? 0 : each.rows));
  const body = table(steps, "", [
    ["Step", "brief", (each) => element("code", each.name)],
    ["Outcome", "rest", (each) => each.outcome],
    ["Rows", "number", (each) => whole(each.rows)],
  ]);
  return card("Row steps", body, `${whole(records)} of ${counted(all, "row")} kept`);
}

function shardsCard(topic, { now }) {
  const body = table(topic.recent_shards, "None yet. A shard is committed when it is big or old enough.", [
    ["Path", "rest", (each) => element("code", each.path)],
    ["Records", "number", (each) => whole(each.records)],
    ["Size", "number", (each) => byteSize(each.size_bytes)],
    ["Age", "number.muted", (each) => duration(now - each.time)],
  ]);
  return card("Recent shards", body);
}

/** The latest of each reason, and any other recent one that says something else. */
function distinctBadMessages({ latest_bad, recent_bad }) {
  const kinds = new Map();
  for (const each of [...latest_bad, ...recent_bad]) {
    const kind = `${each.reason} ${each.detail}`;
    if (!kinds.has(kind)) kinds.set(kind, each);
  }
  return [...kinds.values()].sort((a, b) => a.reason.localeCompare(b.reason) || b.time - a.time);
}

function deadLettersNote({ name, latest_bad }, status) {
  const skipped = latest_bad.filter((each) => each.skipped).map((each) => each.reason);
  const kept = [
    "Dead letters are committed with the shards, to ",
    element("code", `${datasetPath(name, status)}/dead-letters/`),
    ". Once the config can read them, run ",
    element("code", `headrace replay CONFIG ${name}`),
    ". ",
  ];
  const lost = `The config skips ${skipped.join(", ")} messages, so they leave no dead letter to replay.`;
  const words = [...(skipped.length < latest_bad.length ? kept : []), ...(skipped.length ? [lost] : [])];
  return words.length ? element("p.note", ...words) : null;
}

function badCard(topic, status) {
  const body = table(distinctBadMessages(topic), "None.", [
    ["Reason", "brief", (each) => element("span.tag.warning", each.reason)],
    ["Detail", "rest", (each) => each.detail],
    ["Partition, offset", "number", (each) => `${each.partition}, ${each.offset}`],
    lastSeenColumn("time", status.now),
  ]);
  const counts = Object.entries(topic.bad_messages).map(([why, count]) => element("span", `${short(count)} ${why}`));
  return card("Recent bad messages", [body, deadLettersNote(topic, status)], ...counts);
}

const TOPIC_VIEW = {
  kind: "topic",
  about(topic) {
    const framing = topic.framing === "none" ? "unframed" : `${topic.framing} framing`;
    return `${topic.format}, ${framing}${topic.glob ? `, matched by ${topic.glob}` : ""}`;
  },
  counts(topic) {
    return [
      counted(topic.messages, "message"),
      counted(topic.tombstones, "tombstone"),
      `${whole(badTotal(topic))} bad`,
      topic.partitions.length ? `lag ${waiting(topic.partitions)[0]}` : "no partition here",
    ];
  },
  parts: (topic, status) => ({
    top: [],
    left: [partitionsCard(topic), stepsCard(topic), schemasCard(topic, status), shardsCard(topic, status)],
    right: [badCard(topic, status)],
  }),
};
