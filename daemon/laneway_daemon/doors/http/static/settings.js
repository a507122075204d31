// The settings form is read here. An empty field is left out, so the model's default applies.

import { byId } from "./dom.js";

/** The settings are the form's choices of model, priority, system prompt and sampling. */
export class Settings {
  #form = byId("settings");

  /** Fill the list of models, and keep the chosen one if it is still among them. */
  offerModels(names) {
    const { model } = this.#form.elements;
    const chosen = model.value;
    model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }

  /** Return whether every field is valid. If one is not, the browser points at it and says why. */
  validate() {
    if (!this.#form.checkValidity()) byId("sampling").open = true;
    return this.#form.reportValidity();
  }

  /** Return the priority, the system prompt, and the options for the request's body. */
  read() {
    const { model, priority, system, stop, think } = this.#form.elements;
    const options = { model: model.value };
    for (const field of this.#form.querySelectorAll("[type=number]")) {
      if (field.value) options[field.name] = field.valueAsNumber;
    }
    if (stop.value) options.stop = stop.value.split("\n").filter(Boolean);
    if (think.value) options.think = think.value === "true";
    return { priority: priority.value, system: system.value, options };
  }
}
