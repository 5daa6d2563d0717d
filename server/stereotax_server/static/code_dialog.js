// The dialog that exports the explorer's experiment as code, or submits it as a job.

import { requestJson } from "./api.js";
import { $, renderToggleGroup, setChildren } from "./dom.js";
import { formatAsJson, formatAsPython } from "./spec_format.js";

const NOTES = {
  Python: "It runs on this service, and gives the numbers on this page.",
  JSON: "Save it as spec.json, then: stereotax run spec.json",
};

export function showCodeDialog(spec) {
  const [dialog, textarea, status] = [$("#code"), $("#code textarea"), $("#code [role=status]")];
  const url = new URL(".", location).href.replace(/\/$/, "");

  function selectLanguage(language) {
    renderToggleGroup($("#languages"), Object.keys(NOTES).map((name) => [name, name]), language,
      selectLanguage);
    textarea.value = language === "JSON" ? formatAsJson(spec) : formatAsPython(spec, url);
    setChildren(status, NOTES[language]);
  }

  $("#copy").onclick = async () => {
    try {
      await navigator.clipboard.writeText(textarea.value);
      setChildren(status, "Copied.");
    } catch {
      // Browsers have no clipboard API for a remote host over plain HTTP.
      textarea.select();
      setChildren(status,
        document.execCommand("copy") ? "Copied." : "Selected. Press Ctrl-C or ⌘C.");
    }
  };
  $("#submit-job").onclick = async ({ target }) => {
    target.disabled = true;
    try {
      const { id } = await requestJson("jobs", { body: spec });
      dialog.close();
      location.hash = `jobs/${id}`;
    } catch (error) {
      setChildren(status, error.message);
    }
    target.disabled = false;
  };
  selectLanguage("Python");
  dialog.showModal();
}
