// The section of a topic or a join. One that is closed draws only its heading, so hundreds of them cost little.

const MOST_OPEN_AT_FIRST = 8;
const VERDICTS = { failing: "Failing", warning: "Needs attention" };

const datasetPath = (name, { output }) => (output ? `${output.replace(/\/+$/, "")}/${name}` : name);

class DatasetSection {
  /** `view` is TOPIC_VIEW or JOIN_VIEW. */
  constructor(view, name, isOpen) {
    this.view = view;
    this.heading = element("summary.heading");
    this.slots = { top: element("div.slot"), left: element("div.stack"), right: element("div.slot") };
    this.features = new FeaturesCard(name);
    const pair = element("div.pair", this.slots.left, element("div.stack", this.features.element, this.slots.right));
    this.element = element(`details.${view.kind}`, this.heading, this.slots.top, pair);
    this.element.open = isOpen;
    this.element.addEventListener("toggle", () => this.draw());
  }

  show(dataset, status, severity) {
    Object.assign(this, { dataset, status, severity });
    this.draw();
  }

  draw() {
    const { view, dataset, status, severity } = this;
    update(this.heading, [
      element("h2", dataset.name),
      severity in VERDICTS ? element(`span.tag.${severity}`, VERDICTS[severity]) : null,
      element("span.muted", `${view.about(dataset)}${dataset.stopped ? ", stopped" : ""}`),
      status.output ? element("code.aside", datasetPath(dataset.name, status)) : null,
      element("span.counts", view.counts(dataset).join(" · ")),
    ]);
    if (!this.element.open) return;
    for (const [slot, cards] of Object.entries(view.parts(dataset, status))) update(this.slots[slot], cards);
    this.features.show(dataset, status.now);
  }
}

class DatasetList {
  constructor(container, view) {
    Object.assign(this, { container, view, sections: new Map() });
  }

  show(datasets, status) {
    const names = new Set(datasets.map((each) => each.name));
    for (const [name, section] of this.sections) {
      if (names.has(name)) continue;
      section.element.remove();
      this.sections.delete(name);
    }
    // The most severe problem comes first, so it is the one that stays in the map.
    const severities = new Map(status.problems.map((each) => [each.dataset, each.severity]).reverse());
    for (const dataset of datasets) {
      if (!this.sections.has(dataset.name)) {
        const section = new DatasetSection(this.view, dataset.name, datasets.length <= MOST_OPEN_AT_FIRST);
        this.sections.set(dataset.name, section);
        this.container.append(section.element);
      }
      this.sections.get(dataset.name).show(dataset, status, severities.get(dataset.name));
    }
  }
}
