// Elements from values. Nothing on this page is ever parsed as markup.

/** `selector` is a tag with any classes, as in "td.number". Children that are strings stay text. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes.filter(Boolean));
  made.append(...children.filter((child) => child != null));
  return made;
}

function shape(tag, attributes, text = "") {
  const made = withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  made.textContent = text;
  return made;
}

function withAttributes(target, attributes) {
  for (const [name, value] of Object.entries(attributes)) target.setAttribute(name, value);
  return target;
}

/** Each column is [heading, class, a function from a row to its cell]. */
function table(rows, whenEmpty, columns) {
  if (!rows.length) return element("p.empty", whenEmpty);
  const head = element("tr", ...columns.map(([heading, kind]) => element(`th.${kind}`, heading)));
  const line = (row) => element("tr", ...columns.map((column) => tableCell(row, column)));
  return element("div.scroller", element("table", element("thead", head), element("tbody", ...rows.map(line))));
}

/** It carries its heading, for screens so narrow that the cells of a row are stacked. */
function tableCell(row, [heading, kind, content]) {
  return withAttributes(element(`td.${kind}`, content(row)), { "data-heading": heading });
}

function card(title, body, ...aside) {
  const heading = element("div.heading", element("h3", title), element("span.aside", ...aside));
  return element(`section.card.${title.toLowerCase().replaceAll(" ", "-")}`, heading, ...[body].flat());
}

/** Each is [name, figure, note]. */
function figures(all) {
  return all.map(([name, figure, note]) =>
    element(
      "dl",
      element("dt", name),
      element(figure === UNKNOWN ? "dd.figure.unknown" : "dd.figure", figure),
      element("dd.muted", note),
    ),
  );
}

/** Bring `shown` to match `wanted`, touching only what differs, so that selections and scrolling last. */
function update(shown, children) {
  const wanted = children.filter((child) => child != null).map((child) => (child instanceof Node ? child : new Text(child)));
  [...shown.childNodes].slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}
