// Asks the service for its status once a second, and shows it.

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const RATE_SAMPLES = 3;
const VERDICTS = { failing: "Failing", warning: "Needs attention" };
const PHASES = { starting: "Starting", stopping: "Stopping" };
const DROP_REASONS = {
  where: "did not meet the condition",
  sample: "left out of the sample",
  unlabelled: "the label cannot be known",
  expired: "removed before they were joined",
};

// Rows that a step drops count too, or a strict `where` would look like a service that has stopped reading.
const decodedRows = (sample) => sample.records + sample.dropped_rows;
const messageBytes = (sample) => sample.message_bytes;

const byId = (id) => document.getElementById(id);
const throughputChart = new Chart(byId("throughput"), 4);
const lagChart = new Chart(byId("lag"), 100); // On a finer scale, ordinary jitter would look like trouble.

/** The rate of a running total, smoothed over a few samples because batches come in bursts. */
function rates(history, total) {
  return history.slice(1).map((sample, index) => {
    const earlier = history[Math.max(0, index + 1 - RATE_SAMPLES)];
    return [sample.time, (total(sample) - total(earlier)) / (sample.time - earlier.time)];
  });
}

function currentRate(status, total) {
  const [time, rate] = rates(status.history, total).at(-1) ?? [0, 0];
  return status.now - time > RATE_SAMPLES ? 0 : rate; // A loop that is stuck takes no samples.
}

function showHealth(tone, words) {
  byId("health").className = tone;
  update(byId("health"), [new Text(words)]);
  document.title = `${words} · Headrace`;
}

function problemCard({ severity, title, advice, cause }) {
  const words = advice.split("`").map((part, index) => (index % 2 ? element("code", part) : part));
  const quote = cause ? element("samp", element("code", cause)) : null;
  return element(`section.problem.${severity}`, element("h2", title), element("p", ...words), quote);
}

/** Each is [name, figure, note]. */
function figures(all) {
  return all.map(([name, figure, note]) =>
    element("dl", element("dt", name), element("dd.figure", figure), element("dd.muted", note)),
  );
}

function totals(status) {
  const ofTopics = (key) => sum(status.topics, (topic) => topic[key]);
  const partitions = status.topics.flatMap((topic) => topic.partitions);
  const oldest = Math.min(...partitions.map((each) => each.uncommitted_since ?? Infinity));
  const bad = sum(status.topics.flatMap((topic) => Object.values(topic.bad_messages)), Number);
  const reading = status.paused ? "reading is paused" : `${byteSize(currentRate(status, messageBytes))} a second`;
  const stored = `${counted(ofTopics("committed_shards"), "shard")}, ${byteSize(ofTopics("committed_bytes"))}`;
  const age = oldest < Infinity ? `oldest read ${duration(status.now - oldest)} ago` : "nothing uncommitted";
  const [decoded, kept] = [decodedRows, (sample) => sample.records].map((total) => currentRate(status, total));
  return figures([
    ["Records a second", short(decoded), kept < decoded ? `${reading}, ${percent(kept, decoded)} kept` : reading],
    ["Waiting in Kafka", short(sum(partitions, (each) => each.lag ?? 0)), `on ${counted(partitions.length, "partition")}`],
    ["In open shards", short(sum(partitions, (each) => each.uncommitted_records)), age],
    ["Records committed", short(ofTopics("committed_records")), stored],
    ["Bad messages", short(bad), `of ${short(ofTopics("messages"))} read`],
  ]);
}

function card(title, body, ...aside) {
  const heading = element("div.heading", element("h3", title), element("span.aside", ...aside));
  return element(`section.card.${title.toLowerCase().replaceAll(" ", "-")}`, heading, body);
}

/** What is not yet committed, on one scale for all of a topic's partitions. */
function backlogBar(partition, longest) {
  const parts = { open: partition.read_offset - partition.committed_offset, waiting: partition.lag ?? 0 };
  const pieces = Object.entries(parts).filter(([, size]) => size > 0).map(([name, size]) => {
    const piece = element(`i.${name}`);
    piece.style.width = `${(100 * size) / longest}%`;
    return piece;
  });
  return element("div.bar", ...pieces);
}

function partitionsCard({ partitions }) {
  const longest = Math.max(1, ...partitions.map((each) => each.read_offset - each.committed_offset + (each.lag ?? 0)));
  const body = table(partitions, "None is assigned to this replica.", [
    ["#", "brief", (each) => each.index],
    ["Committed offset", "number", (each) => whole(each.committed_offset)],
    ["Open", "number", (each) => whole(each.uncommitted_records)],
    ["Waiting", "number", (each) => (each.lag === null ? "unknown" : whole(each.lag))],
    ["", "rest", (each) => backlogBar(each, longest)],
  ]);
  const key = (name, words) => element("span", element(`i.${name}`), words);
  return card("Partitions", body, key("open", "read, not committed"), key("waiting", "waiting in Kafka"));
}

function writerVerdict({ problem, dropped_fields }) {
  if (problem) return element("span", element("span.tag.failing", "unreadable"), ` ${problem}`);
  if (dropped_fields) return element("span", element("span.tag.notice", "leaves out"), ` ${dropped_fields}`);
  return element("span.tag.healthy", "read in full");
}

function schemasCard(topic) {
  const body = table(topic.writers, "No writer schema seen yet.", [
    ["Writer", "brief", (each) => element("code", each.id)],
    ["Fields", "rest", writerVerdict],
  ]);
  return card("Schemas", body);
}

function featuresCard({ features, feature_count, features_version }) {
  if (features_version === null) return card("Features", element("p.empty", "No schema is chosen yet."));
  const chips = features.map(({ name, type }) => element("li", element("code", name), " ", element("small", type)));
  const unlisted = feature_count - features.length;
  const list = element("ul.chips", ...chips, unlisted ? element("li.muted", `and ${whole(unlisted)} more`) : null);
  return card("Features", list, `${whole(feature_count)} in version ${features_version}`);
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

function shardsCard(topic, when) {
  const body = table(topic.recent_shards, "None yet. A shard is committed when it is big or old enough.", [
    ["Path", "rest", (each) => element("code", each.path)],
    ["Records", "number", (each) => whole(each.records)],
    ["Size", "number", (each) => byteSize(each.size_bytes)],
    when,
  ]);
  return card("Recent shards", body);
}

function badCard(topic, when) {
  const body = table(topic.recent_bad, "None.", [
    ["Reason", "brief", (each) => element("span.tag.warning", each.reason)],
    ["Detail", "rest", (each) => each.detail],
    ["Partition, offset", "number", (each) => `${each.partition}, ${each.offset}`],
    when,
  ]);
  const counts = Object.entries(topic.bad_messages).map(([why, count]) => element("span", `${short(count)} ${why}`));
  return card("Recent bad messages", body, ...counts);
}

function datasetHeading(name, about, { output }) {
  const place = output ? element("code.aside", `${output}/${name}`) : null;
  return element("div.heading", element("h2", name), element("span.muted", about), place);
}

function topicSection(topic, status) {
  const when = ["Age", "number.muted", (event) => duration(status.now - event.time)];
  const framing = topic.framing === "none" ? "unframed" : `${topic.framing} framing`;
  const glob = topic.glob ? `, matched by ${topic.glob}` : "";
  const about = `${topic.format}, ${framing}${glob}${topic.stopped ? ", stopped" : ""}`;
  return element(
    "section.topic",
    datasetHeading(topic.name, about, status),
    element(
      "div.pair",
      element("div.stack", partitionsCard(topic), stepsCard(topic), shardsCard(topic, when)),
      element("div.stack", featuresCard(topic), schemasCard(topic), badCard(topic, when)),
    ),
  );
}

function joinTotals(join, now) {
  const waitsFor = join.waits_for ?? (join.delay_seconds ? "their turn" : "their windows to close");
  const lastCommit = join.committed_at === null ? "no commit yet" : `last commit ${duration(now - join.committed_at)} ago`;
  const stored = `${counted(join.committed_shards, "shard")}, ${byteSize(join.committed_bytes)}`;
  const waiting = join.stopped ? "when it stopped" : join.waiting_rows ? `for ${waitsFor}` : "none";
  return figures([
    ["Delay", duration(join.delay_seconds), join.delay_seconds ? "since the next rows were due" : "no row is due"],
    ["Rows waiting", short(join.waiting_rows), waiting],
    ["Rows joined", short(join.joined_rows), lastCommit],
    ["Records committed", short(join.committed_records), stored],
    ["Dead letters", short(join.dead_letters), "of the join itself"],
  ]);
}

function matchesCard({ inputs, joined_rows }) {
  const body = table(inputs, "", [
    ["Input", "rest", (each) => element("span", element("code", each.name), " ", element("small.muted", each.role))],
    ["Rows matched", "number", (each) => whole(each.matched_rows)],
    ["Match rate", "number", (each) => (joined_rows ? percent(each.matched_rows, joined_rows) : "")],
    ["Dead letters", "number", (each) => (each.dead_letters === null ? "" : whole(each.dead_letters))],
  ]);
  const mayMiss = inputs.some((each) => each.dead_letters);
  return card("Matches", body, mayMiss ? "each dead letter may be a missed label" : null);
}

function droppedCard({ dropped_rows }) {
  const body = table(Object.entries(dropped_rows), "", [
    ["Cause", "brief", ([cause]) => element("code", cause)],
    ["Meaning", "rest", ([cause]) => DROP_REASONS[cause]],
    ["Rows", "number", ([, rows]) => whole(rows)],
  ]);
  return card("Dropped rows", body);
}

function joinSection(join, status) {
  const others = join.inputs.map((each) => each.name).join(" and ");
  return element(
    "section.join",
    datasetHeading(join.name, `joins ${join.rows} to ${others}${join.stopped ? ", stopped" : ""}`, status),
    element("section.card.totals", ...joinTotals(join, status.now)),
    element(
      "div.pair",
      element("div.stack", matchesCard(join), droppedCard(join)),
      element("div.stack", featuresCard(join)),
    ),
  );
}

function show(status) {
  const worst = status.problems[0]?.severity;
  if (worst in VERDICTS) showHealth(worst, VERDICTS[worst]);
  else showHealth(status.phase in PHASES ? "notice" : "healthy", PHASES[status.phase] ?? "Healthy");
  document.querySelector("main").hidden = false;
  update(byId("about"), [new Text(`Version ${status.version}, up for ${duration(status.now - status.started_at)}`)]);
  update(byId("problems"), status.problems.map(problemCard));
  update(byId("totals"), totals(status));
  update(byId("joins"), status.joins.map((join) => joinSection(join, status)));
  update(byId("topics"), status.topics.map((topic) => topicSection(topic, status)));
  throughputChart.show(rates(status.history, decodedRows), status.now);
  lagChart.show(status.history.map((sample) => [sample.time, sample.lag]), status.now);
}

function showUnreachable() {
  const advice = "It has stopped, or the network is in the way. The figures below are the last that it sent.";
  showHealth("failing", "Not answering");
  update(byId("problems"), [problemCard({ severity: "failing", title: "Headrace is not answering", advice })]);
}

async function refresh() {
  const request = { headers: { Accept: "application/json" }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const status = await fetch(location.origin + location.pathname, request)
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  setTimeout(refresh, REFRESH_MS);
  document.body.classList.toggle("unreachable", !status);
  if (status) show(status);
  else showUnreachable();
}

refresh();
