// Asks the service, and keeps the answers. A view says what it needs each time that it is made.

const TIMEOUT_MS = 70_000; // the service may wait a minute for a schedd
const RETRY_S = 5;
const MOST_KEPT = 30; // so that Back shows a view at once
const answers = new Map();
const needed = new Set();
export const arrivals = new EventTarget();

export function queryString(query) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

async function request(url, timeout) {
  try {
    const reply = await fetch(url, { signal: AbortSignal.timeout(timeout) });
    const body = await reply.json().catch(() => null); // a proxy's own errors are not JSON
    if (reply.ok && body) return { data: body };
    return { error: { status: reply.status, text: body?.error, retry: Number(reply.headers.get("Retry-After")) } };
  } catch {
    return { error: { status: 0 } };
  }
}

async function update(answer) {
  answer.due = Infinity;
  const { data, error } = await request(answer.url, answer.timeout);
  // What was shown stays through a passing failure, but not after a refusal.
  if (data || [400, 401, 403, 404].includes(error.status)) Object.assign(answer, { data, at: Date.now() });
  answer.error = error;
  const passing = error && (!error.status || error.status >= 429);
  answer.due = Date.now() + 1000 * (passing ? error.retry || Math.min(RETRY_S, answer.every) : answer.every);
  arrivals.dispatchEvent(new Event("answer"));
}

// Returns the latest answer at once: `data`, `error`, both or neither. It is asked for again `every` so many seconds.
export function ask(route, query = {}, { every = 15, timeout = TIMEOUT_MS } = {}) {
  const url = route + queryString(query);
  const answer = Object.assign(answers.get(url) ?? { url, due: 0 }, { every, timeout });
  answers.delete(url);
  answers.set(url, answer);
  if (answers.size > MOST_KEPT) answers.delete(answers.keys().next().value);
  needed.add(answer);
  return answer;
}

export const forgetNeeds = () => needed.clear();

export function refresh() {
  if (!document.hidden) for (const answer of needed) if (answer.due <= Date.now()) update(answer);
}
