// What is shown while an answer is awaited, or when it is an error.
import { capital } from "./format.js";
import { muted, notice, withCode } from "./parts.js";

const AGAIN = "The page tries again by itself.";
const FAILURES = {
  0: ["bad", "The service cannot be reached", `${AGAIN} If you had to sign in, reload it.`],
  400: ["warn", "That cannot be looked up"],
  401: ["warn", "You are not signed in", "Reload the page to sign in."],
  403: ["plain", "You may not see this"],
  404: ["plain", "Not found"],
  429: ["warn", "Too many requests", AGAIN],
  502: ["bad", "The service cannot be reached", AGAIN],
  503: ["warn", "Not available now", AGAIN],
  504: ["warn", "The answer took too long", AGAIN],
};
export const sentence = (text) => text && withCode(capital(text).replace(/[^.]$/, "$&."));

export function failure({ error, data }) {
  const [tone, headline, next] = FAILURES[error.status] ?? ["bad", `The service failed to answer (HTTP ${error.status})`, AGAIN];
  return notice(tone, headline, muted(sentence(error.text), " ", next, data && " What follows is out of date."));
}

// Gives `make` the data, if there is any.
export function when(answer, make) {
  // The top of the page already says that the service cannot be reached.
  const isSaid = answer.data && [0, 502].includes(answer.error?.status);
  return [answer.error && !isSaid && failure(answer), answer.data ? make(answer.data) : !answer.error && muted("Loading…")];
}

export const memoryNote = ({ in_memory: inMemory }) =>
  inMemory && muted(withCode("The ledger is only in memory, so it begins again when the service restarts. The setting `database` keeps it."));
