// Numbers, sizes and times as text.

export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function rounded(n, digits) {
  const least = 10 ** -digits;
  if (n > 1e-9 && n < least / 2) return `< ${least}`;
  return Math.max(0, n).toLocaleString("en", { minimumFractionDigits: n > 1e-9 ? digits : 0, maximumFractionDigits: digits });
}
export const hours = (n) => rounded(n, n >= 100 ? 0 : n >= 1 ? 1 : 2);
export const money = (n) => rounded(n, 2);

const size = (mib) => (mib >= 1024 ? `${Number((mib / 1024).toFixed(1))} GiB` : `${Math.round(mib)} MiB`);
export const flavor = (row) => `${row.backend}/${row.flavor}`;
export const shape = (row) =>
  [`${row.cpus} CPU`, size(row.memory_mib), row.disk_mib && `${size(row.disk_mib)} disk`, row.gpus && `${row.gpus} GPU`]
    .filter(Boolean).join(", ");
export const states = (pilots) =>
  Object.entries(pilots).filter(([, n]) => n).map(([state, n]) => `${n.toLocaleString("en")} ${state}`).join(", ");

export function duration(seconds) {
  const [s, min, h, d] = [1, 60, 3600, 86400].map((length) => Math.max(0, Math.floor(seconds / length)));
  const text = d >= 2 ? `${d} d ${h % 24} h` : h >= 2 ? `${h} h ${min % 60} min` : min >= 2 ? `${min} min` : `${s} s`;
  return text.replace(/ 0 \w+$/, "").replaceAll(" ", "\u00a0");
}

function dates(options) {
  const format = new Intl.DateTimeFormat("en-GB", options);
  return (time) => format.format(time * 1000);
}
const [DAY, CLOCK] = [{ day: "numeric", month: "short" }, { hour: "2-digit", minute: "2-digit" }];
// In the reader's time zone.
export const clock = dates(CLOCK);
export const day = dates(DAY);
export const minute = dates({ ...DAY, ...CLOCK });
export const moment = dates({ ...DAY, year: "numeric", ...CLOCK, second: "2-digit", timeZoneName: "short" });
// Usage and budgets are counted in the days of UTC.
export const utcDay = dates({ ...DAY, timeZone: "UTC" });
export const utcDate = dates({ ...DAY, year: "numeric", timeZone: "UTC" });
export const utcMonth = dates({ month: "short", year: "numeric", timeZone: "UTC" });
export const utcMinute = dates({ ...DAY, ...CLOCK, timeZone: "UTC" });
export const isoDate = (time) => new Date(time * 1000).toISOString().slice(0, 10);
