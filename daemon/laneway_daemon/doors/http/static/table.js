// The table lists the requests: those under way, and then those that ended last.

import { html } from "./dom.js";
import { formatDuration, formatWhole } from "./format.js";

const LISTED_ENDED = 12;
const HELD_MS = 1000; // without a step for so long, a request is shown as held

/** Replace the rows of the table's body with the history's live and latest requests. */
export function drawTable(body, history) {
  const requests = [...history.requests.values()];
  const endMs = (request) => request.stays.at(-1).ended_ms;
  const live = requests.filter((request) => endMs(request) === undefined);
  const ended = requests.filter(endMs).sort((a, b) => endMs(b) - endMs(a));
  body.replaceChildren(
    ...[...live, ...ended.slice(0, LISTED_ENDED)].map((request) => buildRow(request, history)),
  );
}

/** Return a request's row: its priority, state, token counts, time waited and preemptions. */
function buildRow(request, history) {
  const state = stateOf(request.stays.at(-1), history.nowMs);
  const waitedMs = request.stays
    .filter((stay) => stay.place !== "lane")
    .reduce((sum, stay) => sum + history.endMs(stay) - stay.began_ms, 0);
  return html(
    "tr",
    {},
    html("td", {}, `#${request.id}`),
    html("td", {}, request.priority),
    html("td", { class: `state ${state}` }, state),
    html("td", { class: "number" }, formatWhole(request.prompt_tokens)),
    html("td", { class: "number" }, formatWhole(request.generated_tokens)),
    html("td", { class: "number optional" }, formatDuration(waitedMs)),
    html("td", { class: "number optional" }, request.preemptions ? `${request.preemptions}×` : ""),
  );
}

/** Return a stay's state: ended, queued, preempted, prefill, decode, or held in an idle lane. */
function stateOf(stay, nowMs) {
  if (stay.ended_ms !== undefined) return "ended";
  if (stay.place !== "lane") return stay.place;
  const last = stay.steps.at(-1);
  return last && nowMs - last.ended_ms < HELD_MS ? last.kind : "held";
}
