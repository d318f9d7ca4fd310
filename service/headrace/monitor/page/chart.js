// An area chart of [time, value] points, which the pointer or the keyboard can read. A null value is unknown.

const MARGIN = { left: 42, right: 8, top: 8, bottom: 22 };
const SHORTEST_SPAN_SECONDS = 30;
const TICK_STEPS_SECONDS = [5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600];
const TICK_WIDTH = 90;
const KEY_STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity };

/** Round values from zero to just above `highest`. */
function valueTicks(highest) {
  const rough = highest / 4;
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  return Array.from({ length: Math.ceil(highest / step) + 1 }, (_, index) => index * step);
}

function timeTicks(start, end, width) {
  const step = TICK_STEPS_SECONDS.find((each) => (each / (end - start)) * width >= TICK_WIDTH) ?? end - start;
  const first = Math.ceil(start / step) * step;
  return Array.from({ length: Math.floor((end - first) / step) + 1 }, (_, index) => first + index * step);
}

class Chart {
  constructor(figure, lowestTop) {
    this.lowestTop = lowestTop;
    this.canvas = figure.querySelector("svg");
    this.readout = figure.querySelector("output");
    this.points = [];
    this.now = 0;
    this.pointerX = null;
    this.keyTime = null; // The point that the keyboard has chosen. Null follows the latest.
    this.canvas.addEventListener("pointermove", (event) => this.point(event.offsetX));
    this.canvas.addEventListener("pointerleave", () => this.point(null));
    this.canvas.addEventListener("keydown", (event) => this.press(event));
    this.canvas.addEventListener("focus", () => this.choose(null));
    this.canvas.addEventListener("blur", () => this.choose(null));
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  show(points, now) {
    Object.assign(this, { points, now });
    this.draw();
  }

  point(x) {
    this.pointerX = x;
    this.draw();
  }

  choose(time) {
    this.keyTime = time;
    this.draw();
  }

  press(event) {
    const isChartKey = event.key === "End" || event.key in KEY_STEPS;
    if (!isChartKey || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const index = event.key === "End" ? Infinity : Math.max(0, this.chosenIndex() + KEY_STEPS[event.key]);
    this.pointerX = null;
    this.choose(index < this.points.length - 1 ? this.points[index][0] : null);
  }

  chosenIndex() {
    const index = this.points.findIndex(([time]) =>
      this.pointerX === null ? time >= (this.keyTime ?? Infinity) : this.x(time) >= this.pointerX,
    );
    return index < 0 ? this.points.length - 1 : index;
  }

  draw() {
    const { width, height } = this.canvas.getBoundingClientRect();
    if (!width) return;
    const start = Math.min(this.points[0]?.[0] ?? this.now, this.now - SHORTEST_SPAN_SECONDS);
    const values = valueTicks(Math.max(this.lowestTop, ...this.points.map(([, value]) => value)));
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    this.x = (time) => MARGIN.left + ((time - start) / (this.now - start)) * (right - MARGIN.left);
    this.y = (value) => bottom - (value / values.at(-1)) * (bottom - MARGIN.top);
    const times = timeTicks(start, this.now, right - MARGIN.left).filter((time) => this.x(time) < right - 20);
    this.canvas.replaceChildren(
      ...values.flatMap((value) => this.valueRule(value, right)),
      ...times.map((time) => shape("text", { x: this.x(time), y: height - 4, "text-anchor": "middle" }, clockTime(time))),
      ...(this.points.length ? [...this.knownRuns().flatMap((run) => this.curve(run)), ...this.marker()] : []),
    );
  }

  valueRule(value, right) {
    const y = Math.round(this.y(value)) + 0.5;
    return [
      shape("path", { class: "rule", d: `M${MARGIN.left},${y}H${right}` }),
      shape("text", { x: MARGIN.left - 8, y: y + 4, "text-anchor": "end" }, compact(value)),
    ];
  }

  knownRuns() {
    const runs = [[]];
    for (const point of this.points) {
      if (point[1] === null) runs.push([]);
      else runs.at(-1).push(point);
    }
    return runs.filter((run) => run.length);
  }

  curve(points) {
    const line = `M${points.map(([time, value]) => [this.x(time), this.y(value)]).join("L")}`;
    const area = `${line}V${this.y(0)}H${this.x(points[0][0])}Z`;
    return [shape("path", { class: "area", d: area }), shape("path", { class: "curve", d: line })];
  }

  marker() {
    const index = this.chosenIndex();
    const [time, value] = this.points[index];
    const words = `${value === null ? UNKNOWN : whole(value)} at ${clockTime(time)}`;
    const isRead = this.pointerX !== null || document.activeElement === this.canvas;
    this.readout.textContent = isRead ? words : "";
    const last = this.points.length - 1;
    withAttributes(this.canvas, { "aria-valuemax": last, "aria-valuenow": index, "aria-valuetext": words });
    return [
      ...(isRead ? [shape("path", { class: "cursor", d: `M${this.x(time)},${MARGIN.top}V${this.y(0)}` })] : []),
      ...(value === null ? [] : [shape("circle", { class: "point", cx: this.x(time), cy: this.y(value), r: 4 })]),
    ];
  }
}
