// Polls a view of jobs, and renders a job's state, progress and cancel button.

import { createSignalFactory, requestJson, sleep } from "./api.js";
import { h, patchChildren, renderAlert, setChildren } from "./dom.js";
import { formatDuration } from "./format.js";

const POLL_INTERVAL_MILLISECONDS = 2000;

/** Shows the result of `render(signal)` in `element` at intervals, until `routeSignal` is aborted.
 * Returns `runAction`, which awaits an action, shows its error if any, and then polls at once. */
export function startPolling(element, routeSignal, render) {
  const [actionError, pollError, body] = [renderAlert(), renderAlert(), h("div")];
  const nextSignal = createSignalFactory();
  setChildren(element, actionError, pollError, body);
  routeSignal.addEventListener("abort", nextSignal);

  async function restartPolling() {
    const signal = nextSignal();
    while (!signal.aborted && !routeSignal.aborted) {
      try {
        if (!document.hidden || !body.firstChild) patchChildren(body, await render(signal));
        setChildren(pollError);
      } catch (error) {
        if (!signal.aborted) patchChildren(pollError, error.message);
      }
      await sleep(POLL_INTERVAL_MILLISECONDS, signal).catch(() => {});
    }
  }

  restartPolling();
  return async function runAction(action) {
    setChildren(actionError);
    try {
      await action();
    } catch (error) {
      setChildren(actionError, error.message);
    }
    restartPolling();
  };
}

export const renderState = ({ state }) => h("span", { class: `state ${state}` }, state);

export function renderProgress(job) {
  const { state, place, cells, cells_done, seconds_left, started, ended, waiting_reason } = job;
  if (waiting_reason) return `waiting: ${waiting_reason}`;
  if (state === "queued") return `position ${place} in the queue`;
  if (state === "done") {
    return `took ${formatDuration((new Date(ended) - new Date(started)) / 1000)}`;
  }
  if (state !== "running") return "";
  if (!cells) return "preparing";
  return [
    h("progress", { max: cells, value: cells_done }),
    ` ${cells_done.toLocaleString("en")} of ${cells.toLocaleString("en")}`,
    seconds_left ? `, about ${formatDuration(seconds_left)} left` : "",
  ];
}

export const renderCancelButton = (job, runAction) =>
  !job.ended && h("button", {
    "data-job": job.id,
    onclick: () => runAction(() => requestJson(`jobs/${job.id}/cancel`, { method: "POST" })),
  }, "Cancel");
