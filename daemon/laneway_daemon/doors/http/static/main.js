// The page starts here. It joins the parts, and stays connected for as long as it is in view.

import { Api } from "./api.js";
import { Chat } from "./chat.js";
import { byId } from "./dom.js";
import { KeyForm } from "./key.js";
import { Lanes } from "./lanes.js";
import { Settings } from "./settings.js";

const RETRY_MS = 2000;

const api = new Api();
const settings = new Settings();
const lanes = new Lanes();
const keyForm = new KeyForm(api, connect);
new Chat(api, settings);
let connection = new AbortController();

/** Show the state of the connection to the daemon. */
function showStatus(text, { live = false } = {}) {
  const status = byId("connection");
  if (status.textContent !== text) status.textContent = text; // a change is read aloud
  status.classList.toggle("live", live);
}

/** Drop any connection, then list the models and watch the timeline, retrying after a failure. */
async function connect() {
  connection.abort();
  if (document.hidden) return; // so that a forgotten tab costs the daemon nothing
  const { signal } = (connection = new AbortController());
  while (!signal.aborted) {
    try {
      settings.offerModels(await api.models(signal));
      keyForm.dismiss();
      await lanes.watch(api.timeline(signal), () => showStatus("Live", { live: true }));
    } catch (error) {
      if (error.cause === "unsupported") return showStatus(`Chat only: ${error.message}`);
      if (!signal.aborted) showStatus(`Trying again: ${error.message}`);
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

api.addEventListener("locked", () => {
  connection.abort();
  showStatus("Needs a key");
  keyForm.ask();
});
document.addEventListener("visibilitychange", connect);
connect();
