// Asks the service for its status once a second, and shows it.

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const RATE_SAMPLES = 3;
const PROBLEMS_SHOWN = 6;
const EARLIER_EXIT_SECONDS = 600;
const PHASES = { starting: "Starting", stopping: "Stopping" };
// By the outcome in the service's notice: [severity, verdict, title, advice].
const EXITS = {
  finished: ["notice", "Finished", "Headrace has finished", "It has committed all that its topics held."],
  stopped: ["notice", "Stopped", "Headrace was told to stop", "It goes on from its last commit when it is started again."],
  failed: ["failing", "Stopped", "Headrace stopped itself", "Mend the cause, and start it again. A restart is safe."],
  crashed: ["failing", "Stopped", "Headrace met an unexpected error", "Its log has the traceback. A restart is safe."],
};

// Rows that a step drops count too, or a strict `where` would look like a service that has stopped reading.
const decodedRows = (sample) => sample.records + sample.dropped_rows;
const messageBytes = (sample) => sample.message_bytes;

const byId = (id) => document.getElementById(id);
const throughputChart = new Chart(byId("throughput"), 4);
const lagChart = new Chart(byId("lag"), 100); // On a finer scale, ordinary jitter would look like trouble.
const joinList = new DatasetList(byId("joins"), JOIN_VIEW);
const topicList = new DatasetList(byId("topics"), TOPIC_VIEW);

let lastAnswer = null; // { status, time }, by this browser's clock.
let exitNotice = null;

/** The service's answer, or null if it gives none. */
function fetchJson(url) {
  const request = { headers: { Accept: "application/json" }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  return fetch(url, request)
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
}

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
  update(byId("health"), [words]);
  document.title = `${words} · Headrace`;
}

function problemCard({ severity, title, advice, cause }) {
  const words = advice.split("`").map((part, index) => (index % 2 ? element("code", part) : part));
  const quote = cause ? element("samp", element("code", cause)) : null;
  return element(`section.problem.${severity}`, element("h2", title), element("p", ...words), quote);
}

function showProblems(problems) {
  const [more, rest] = [byId("more-problems"), problems.slice(PROBLEMS_SHOWN)];
  update(byId("problems"), problems.slice(0, PROBLEMS_SHOWN).map(problemCard));
  more.hidden = !rest.length;
  update(more, [element("summary", `${whole(rest.length)} more`), ...(more.open ? rest.map(problemCard) : [])]);
}

function throughput(status) {
  if (status.history.length < 2) return [UNKNOWN, "not measured yet"];
  const reading = status.paused ? "reading is paused" : `${byteSize(currentRate(status, messageBytes))} a second`;
  const [decoded, kept] = [decodedRows, (sample) => sample.records].map((total) => currentRate(status, total));
  return [short(decoded), kept < decoded ? `${reading}, ${percent(kept, decoded)} kept` : reading];
}

function totals(status) {
  const ofTopics = (key) => sum(status.topics, (topic) => topic[key]);
  const partitions = status.topics.flatMap((topic) => topic.partitions);
  const oldest = partitions.reduce((time, each) => Math.min(time, each.uncommitted_since ?? Infinity), Infinity);
  const stored = `${counted(ofTopics("committed_shards"), "shard")}, ${byteSize(ofTopics("committed_bytes"))}`;
  const age = oldest < Infinity ? `oldest read ${duration(status.now - oldest)} ago` : "nothing uncommitted";
  return figures([
    ["Records a second", ...throughput(status)],
    ["Waiting in Kafka", ...waiting(partitions)],
    ["In open shards", short(sum(partitions, (each) => each.uncommitted_records)), age],
    ["Records committed", short(ofTopics("committed_records")), stored],
    ["Bad messages", short(sum(status.topics, badTotal)), `of ${short(ofTopics("messages"))} read`],
    ["Tombstones", short(ofTopics("tombstones")), "null values, skipped"],
  ]);
}

/** A supervisor may restart the service before anyone has read why it exited. */
function earlierExit({ now }) {
  if (!exitNotice?.cause || now - exitNotice.time > EARLIER_EXIT_SECONDS) return [];
  const advice = `It exited with this error on ${dateAndTime(exitNotice.receivedAt)}.`;
  return [{ severity: "notice", title: "Headrace has been restarted", advice, cause: exitNotice.cause }];
}

function show(status) {
  const worst = status.problems[0]?.severity;
  if (worst in VERDICTS) showHealth(worst, VERDICTS[worst]);
  else showHealth(status.phase in PHASES ? "notice" : "healthy", PHASES[status.phase] ?? "Healthy");
  document.querySelector("main").hidden = false;
  update(byId("about"), [`Version ${status.version}, up for ${duration(status.now - status.started_at)}`]);
  showProblems([...status.problems, ...earlierExit(status)]);
  update(byId("totals"), totals(status));
  joinList.show(status.joins, status);
  topicList.show(status.topics, status);
  throughputChart.show(rates(status.history, decodedRows), status.now);
  const unknownAt = new Set(status.lag_unknown_at);
  lagChart.show(status.history.map(({ time, lag }) => [time, unknownAt.has(time) ? null : lag]), status.now);
}

const moment = (seconds) => `${dateAndTime(seconds)}, ${duration(Date.now() / 1000 - seconds)} ago`;
const hasExited = () => exitNotice !== null && exitNotice.started_at >= (lastAnswer?.status.started_at ?? 0);

function showGone() {
  const stale = lastAnswer ? " The figures below are the last that it sent." : "";
  if (lastAnswer) update(byId("about"), [`Version ${lastAnswer.status.version}`]);
  if (hasExited()) {
    const [severity, verdict, title, remedy] = EXITS[exitNotice.outcome];
    const advice = `It exited on ${moment(exitNotice.receivedAt)}. ${remedy}${stale}`;
    showHealth(severity, verdict);
    showProblems([{ severity, title, advice, cause: exitNotice.cause }]);
  } else {
    const since = lastAnswer ? `It last answered on ${moment(lastAnswer.time)}. ` : "";
    const advice = `${since}It gave no reason: it may have been killed, or the network is in the way.${stale}`;
    showHealth("failing", "Not answering");
    showProblems([{ severity: "failing", title: "Headrace is not answering", advice }]);
  }
}

async function refresh() {
  const status = await fetchJson(location.origin + location.pathname);
  setTimeout(refresh, REFRESH_MS);
  if (status) lastAnswer = { status, time: Date.now() / 1000 };
  const isGone = !status || hasExited();
  document.body.classList.toggle("unreachable", isGone);
  if (isGone) showGone();
  else show(status);
  if (!isGone && exitStream.readyState === EventSource.CLOSED) exitStream = listenForExit();
}

/** The browser reconnects by itself, unless a proxy has answered with an error. */
function listenForExit() {
  const stream = new EventSource("exit");
  stream.addEventListener("message", ({ data }) => {
    exitNotice = { ...JSON.parse(data), receivedAt: Date.now() / 1000 };
    stream.close();
  });
  return stream;
}

let exitStream = listenForExit();
refresh();
