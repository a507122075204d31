// The page calls the daemon here. Paths are relative, so that a proxy may serve it under a prefix.

/** The API object makes the page's requests, and sends the event `locked` if a key is refused. */
export class Api extends EventTarget {
  /** Return the API key, which is kept for as long as the tab lasts, or null. */
  get key() {
    return sessionStorage.getItem("laneway-key");
  }

  set key(key) {
    if (key) sessionStorage.setItem("laneway-key", key);
    else sessionStorage.removeItem("laneway-key");
  }

  /** Return the names of the models that the daemon serves. */
  async models(signal) {
    const { data } = await (await this.#fetch("v1/models", { signal })).json();
    return data.map((model) => model.id);
  }

  /** Send a chat, and yield each chunk of its reply in OpenAI's form. */
  async *chat(messages, { priority, options }, signal) {
    const body = { ...options, messages, stream: true, stream_options: { include_usage: true } };
    const response = await this.#fetch("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json", "x-laneway-priority": priority },
      body: JSON.stringify(body),
      signal,
    });
    yield* readEvents(response);
  }

  /** Yield each update on the lanes and the queue, until the signal aborts. */
  async *timeline(signal) {
    yield* readEvents(await this.#fetch("timeline", { signal }));
  }

  /**
   * Fetch a path with the API key, and throw the daemon's own message if it refuses.
   *
   * A refused key also sends the event `locked`.
   */
  async #fetch(path, { headers, ...request }) {
    const bearer = this.key ? { Authorization: `Bearer ${this.key}` } : {};
    const response = await fetch(path, { ...request, headers: { ...headers, ...bearer } }).catch(
      () => Promise.reject(new Error("the daemon cannot be reached")),
    );
    if (response.ok) return response;
    if (response.status === 401) {
      this.dispatchEvent(new Event("locked"));
      throw new Error("the daemon needs an API key");
    }
    const body = await response.json().catch(() => null); // a proxy's refusal may not be JSON
    const message = body?.error?.message ?? `the server answered with status ${response.status}`;
    throw new Error(message, { cause: body?.error?.code });
  }
}

/**
 * Yield the JSON of a response's server-sent events up to `[DONE]`, and throw if one is an error.
 *
 * EventSource would do, if it could post or send a key.
 */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the connection to the daemon was lost");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
