"use strict";
// Numbers as text, and elements from values. Nothing on this page is ever parsed as markup.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const short = (count) => (count < 10000 ? whole(count) : compact(count));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
const clockTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

function byteSize(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${Number((size / 1024 ** power).toFixed(power ? 1 : 0))} ${units[power]}`;
}

/** A share that is close to 0% or 100% is never rounded to it. */
function percent(part, all) {
  const share = (100 * part) / all;
  if (share > 99.9 && share < 100) return ">99.9%";
  return `${Number(share < 1 ? share.toPrecision(2) : share.toFixed(1))}%`;
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(Math.max(seconds, 0) / size)} ${unit}`;
}

/** `selector` is a tag with any classes, as in "td.number". Children that are strings stay text. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes.filter(Boolean));
  made.append(...children.filter((child) => child != null));
  return made;
}

/** Each column is [heading, class, a function from a row to its cell]. */
function table(rows, whenEmpty, columns) {
  if (!rows.length) return element("p.empty", whenEmpty);
  const head = element("tr", ...columns.map(([heading, kind]) => element(`th.${kind}`, heading)));
  const line = (row) => element("tr", ...columns.map(([, kind, cell]) => element(`td.${kind}`, cell(row))));
  return element("div.scroller", element("table", element("thead", head), element("tbody", ...rows.map(line))));
}

/** Bring `shown` to match `wanted`, touching only what differs, so that selections and scrolling last. */
function update(shown, wanted) {
  [...shown.childNodes].slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}
