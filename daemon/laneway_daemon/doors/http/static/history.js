// The timeline's updates are joined into each request's history, apart from any drawing.

const KEPT_MS = 120_000; // the longest span on offer
const KEPT_REQUESTS = 2000;
const JOINED_GAP_MS = 3; // steps this close together are drawn as one
const BRIEF_WAIT_MS = 20; // a shorter wait is not worth a row

/**
 * The history holds the recent requests, each with its stays.
 *
 * A stay is a request's time in one place: queued, in a lane, or preempted.
 */
export class History {
  nowMs = 0;
  workers = [];
  waiting = 0;
  requests = new Map();
  #lastWaits = []; // the latest stay in each row of waits

  /** Take in one of the daemon's updates, and drop what has grown too old. */
  add(update) {
    // Time stands still while nothing happens, which leaves the last work in view.
    if (update.requests.length || !this.requests.size) {
      const listed = new Set(update.requests.map((request) => request.id));
      for (const request of this.requests.values()) {
        // Its end was in an update that the daemon dropped.
        if (!listed.has(request.id)) request.stays.at(-1).ended_ms ??= this.nowMs;
      }
      for (const request of update.requests) this.#mergeRequest(request);
      this.nowMs = update.now_ms;
      this.#prune();
    }
    this.workers = update.workers;
    this.waiting = update.waiting;
  }

  /** Return a deep copy to draw from while the display is paused. */
  copy() {
    return Object.assign(new History(), structuredClone({ ...this }));
  }

  /** Return when a stay ended, or the present if it has not. */
  endMs(stay) {
    return stay.ended_ms ?? this.nowMs;
  }

  /** Add one request's new stays and steps to what is known of it. */
  #mergeRequest({ stays, ...fields }) {
    const known = this.requests.get(fields.id) ?? { stays: [], preemptions: 0 };
    const request = Object.assign(known, fields);
    this.requests.set(request.id, request);
    for (const { steps = [], ...news } of stays) {
      let stay = request.stays.at(-1);
      if (stay?.began_ms !== news.began_ms || stay.place !== news.place) {
        if (stay) stay.ended_ms ??= news.began_ms;
        stay = { ...news, steps: [] };
        request.stays.push(stay);
        if (stay.place === "preempted") request.preemptions += 1;
        if (stay.place !== "lane") this.#assignWaitRow(stay);
      }
      stay.ended_ms = news.ended_ms;
      for (const step of steps) appendSteps(stay.steps, step);
    }
  }

  /** Give a wait the first row of the chart that is free when it begins, unless it is brief. */
  #assignWaitRow(wait) {
    if (wait.ended_ms - wait.began_ms < BRIEF_WAIT_MS) return;
    const free = this.#lastWaits.findIndex((last) => last.ended_ms <= wait.began_ms);
    wait.row = free < 0 ? this.#lastWaits.length : free;
    this.#lastWaits[wait.row] = wait;
  }

  /** Forget the requests and steps that are too old to show, and ended requests over the limit. */
  #prune() {
    const old = (span) => span?.ended_ms < this.nowMs - KEPT_MS;
    for (const { id, stays } of this.requests.values()) {
      const crowded = this.requests.size > KEPT_REQUESTS && stays.at(-1).ended_ms !== undefined;
      if (crowded || old(stays.at(-1))) this.requests.delete(id);
      for (const { steps } of stays) while (old(steps[0])) steps.shift();
    }
  }
}

/** Append a run of steps, or lengthen the last run if it is of the same kind and adjoins it. */
function appendSteps(steps, next) {
  const last = steps.at(-1);
  if (last?.kind === next.kind && next.began_ms - last.ended_ms <= JOINED_GAP_MS) {
    last.ended_ms = next.ended_ms;
  } else {
    steps.push(next);
  }
}
