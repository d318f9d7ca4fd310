"use strict";
// Numbers and times as text.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const short = (count) => (count < 10000 ? whole(count) : compact(count));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
const clockTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
const dateAndTime = (seconds) =>
  new Date(seconds * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });
const UNKNOWN = "unknown";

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
