// What the page shows of a join, besides its features.

const DROP_REASONS = {
  where: "did not meet the condition",
  sample: "left out of the sample",
  unlabelled: "the label cannot be known",
  expired: "removed before they were joined",
  erased: "erased before they were joined",
};

function joinTotals(join, now) {
  const waitsFor = join.waits_for ?? (join.delay_seconds ? "their turn" : "their windows to close");
  const lastCommit = join.committed_at === null ? "no commit yet" : `last commit ${duration(now - join.committed_at)} ago`;
  const stored = `${counted(join.committed_shards, "shard")}, ${byteSize(join.committed_bytes)}`;
  const waitingNote = join.stopped ? "when it stopped" : join.waiting_rows ? `for ${waitsFor}` : "none";
  const progress = [
    ["Delay", duration(join.delay_seconds), join.delay_seconds ? "since the next rows were due" : "no row is due"],
    ["Rows waiting", short(join.waiting_rows), waitingNote],
  ];
  return figures([
    ...(join.reported_at === null ? progress.map(([name]) => [name, UNKNOWN, "it has not read its inputs"]) : progress),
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

function joinDeadLettersCard({ name, dead_letters }, status) {
  if (!dead_letters) return null;
  const place = element("code", `${datasetPath(name, status)}/dead-letters/`);
  return card("Dead letters", element("p.note", "They are in ", place, ". A join's dead letters cannot be replayed."));
}

const JOIN_VIEW = {
  kind: "join",
  about: (join) => `joins ${join.rows} to ${join.inputs.map((each) => each.name).join(" and ")}`,
  counts: (join) => [`${counted(join.joined_rows, "row")} joined`, counted(join.dead_letters, "dead letter")],
  parts: (join, status) => ({
    top: [element("section.card.totals", ...joinTotals(join, status.now))],
    left: [matchesCard(join), droppedCard(join), joinDeadLettersCard(join, status)],
    right: [],
  }),
};
