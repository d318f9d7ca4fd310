// The Features card. It asks for its own figures, and renews them only while it is on or near the screen.

const FEATURES_REFRESH_SECONDS = 2;
// Thousands of rows would make the page slow, so more are added as the list is scrolled.
const FEATURES_AT_ONCE = 100;
const NEAR_PIXELS = 600;
const HISTOGRAM = { width: 96, height: 16, gap: 1, lowestBar: 1 };
const MS_PER_UNIT = { date: 86_400_000, seconds: 1000, millis: 1, micros: 1e-3, nanos: 1e-6 };
const PLAIN_NUMBERS = { least: 1e-3, most: 1e15 };

const significant = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

/** [date, time of day] in UTC, or null unless the value is a date or a timestamp. */
function asMoment(value, unit) {
  return new Date(value * MS_PER_UNIT[unit?.replace(/.*timestamp-/, "")]).toJSON()?.split(/[T.]/) ?? null;
}

function featureRange(min, max, unit) {
  const [first, last] = [asMoment(min, unit), asMoment(max, unit)];
  if (min < max && first && first[0] === last?.[0]) return [first[1], last[1]];
  return [featureValue(min, unit), featureValue(max, unit)];
}

function featureValue(value, unit) {
  const [date] = asMoment(value, unit) ?? [];
  if (date) return date;
  const size = Math.abs(value);
  if (size && (size < PLAIN_NUMBERS.least || size >= PLAIN_NUMBERS.most)) return value.toExponential(1);
  return size < 1000 ? significant(value) : size < 10000 ? whole(value) : compact(value);
}

function histogram({ histogram: counts, min, max, unit }) {
  const [low, high] = featureRange(min, max, unit);
  const subject = unit === "bytes" ? "length" : "value";
  if (min === max) return element("span.muted", `${subject} always ${low}`);
  const { width, height, gap, lowestBar } = HISTOGRAM;
  const [step, highest] = [width / counts.length, Math.max(...counts)];
  const bar = (count, index) =>
    `M${index * step},${height}v-${Math.max(lowestBar, (height * count) / highest)}h${step - gap}V${height}Z`;
  const label = `Histogram of the ${subject}, from ${low} to ${high}: ${counts.join(", ")}`;
  const viewBox = `0 0 ${width} ${height}`;
  const bars = shape("svg", { viewBox, preserveAspectRatio: "none", role: "img", "aria-label": label });
  bars.append(shape("path", { d: counts.map((count, index) => (count ? bar(count, index) : "")).join("") }));
  return element("div.histogram", bars, element("small", low), element("small", high));
}

function featureMean({ mean, unit, always, values, nans, infinities }) {
  if (always || mean === undefined) return "";
  const flaws = [[nans, "NaN"], [infinities, "infinite"]].filter(([count]) => count);
  const notes = flaws.map(([count, kind]) => element("small.flaw", `${percent(count, values)} ${kind}`));
  return element("span", featureValue(mean, unit), unit === "bytes" ? element("small", "bytes long") : null, ...notes);
}

function featureSpread(feature) {
  if (feature.always) return element("span.tag.warning", `always ${feature.always}`);
  return feature.histogram ? histogram(feature) : null;
}

const FEATURE_COLUMNS = [
  ["Feature", "rest", (each) => element("span", element("code", each.name), " ", element("small", each.type))],
  ["Nulls", "number", (each) => (each.null_ratio === undefined ? "" : percent(each.null_ratio, 1))],
  ["Mean", "number", featureMean],
  ["Histogram", "spread", featureSpread],
];

function featuresSource({ rows, sampled_rows, last_row_at }, now) {
  if (!rows) return "No rows yet, so there are no figures.";
  const sample = sampled_rows < rows ? `a sample of ${short(sampled_rows)} of ` : "";
  return `From ${sample}${counted(rows, "recent row")}, up to ${duration(now - last_row_at)} ago.`;
}

class FeaturesCard {
  constructor(name) {
    this.name = name;
    this.dataset = this.answer = null;
    this.now = this.askAt = 0;
    this.limit = FEATURES_AT_ONCE;
    const [label, placeholder] = [`Filter the features of ${name}`, "Filter by name or type"];
    this.filter = withAttributes(element("input"), { type: "search", placeholder, "aria-label": label });
    this.list = withAttributes(element("div.list"), { tabindex: 0, role: "group", "aria-label": `Features of ${name}` });
    this.source = element("p.note");
    this.element = card("Features", [this.filter, this.list, this.source]);
    this.filter.addEventListener("input", () => this.refilter());
    this.list.addEventListener("scroll", () => this.extend());
  }

  show(dataset, now) {
    Object.assign(this, { dataset, now });
    this.drawSummary();
    this.askIfDue();
  }

  isNear() {
    const { top, bottom } = this.element.getBoundingClientRect();
    return bottom > -NEAR_PIXELS && top < innerHeight + NEAR_PIXELS;
  }

  async askIfDue() {
    if (this.dataset.features_version === null || performance.now() < this.askAt || (this.answer && !this.isNear())) return;
    this.askAt = Infinity;
    const answer = await fetchJson(`features?${new URLSearchParams({ dataset: this.name })}`);
    this.askAt = performance.now() + 1000 * Math.max(FEATURES_REFRESH_SECONDS, answer?.refresh_seconds ?? 0);
    if (!answer) return;
    this.answer = answer;
    this.drawSummary();
    this.drawList();
  }

  refilter() {
    this.limit = FEATURES_AT_ONCE;
    this.list.scrollTop = 0;
    this.drawList();
  }

  extend() {
    const { scrollHeight, scrollTop, clientHeight } = this.list;
    if (scrollHeight - scrollTop - clientHeight < NEAR_PIXELS && this.limit < this.answer.features.length) {
      this.limit += FEATURES_AT_ONCE;
      this.drawList();
    }
  }

  drawSummary() {
    const { features_version, feature_count, mask_count } = this.dataset;
    const hasSchema = features_version !== null;
    const unusable = this.answer?.features.filter((each) => each.always).length;
    update(this.element.querySelector(".aside"), [
      unusable ? element("span.tag.warning", `${whole(unusable)} with no usable value`) : null,
      hasSchema ? element("span", `${whole(feature_count - mask_count)} in version ${features_version}`) : null,
    ]);
    this.filter.hidden = this.list.hidden = !this.answer;
    const whyEmpty = hasSchema ? "Loading…" : "No schema is chosen yet.";
    update(this.source, [this.answer ? featuresSource(this.answer, this.now) : whyEmpty]);
  }

  drawList() {
    const words = this.filter.value.toLowerCase().split(/\s+/);
    const text = ({ name, type, always }) => `${name} ${type} ${always ? `always ${always}` : ""}`.toLowerCase();
    const found = this.answer.features.filter((each) => words.every((word) => text(each).includes(word)));
    found.sort((a, b) => Boolean(b.always) - Boolean(a.always));
    update(this.list, [table(found.slice(0, this.limit), "No feature matches.", FEATURE_COLUMNS)]);
  }
}
