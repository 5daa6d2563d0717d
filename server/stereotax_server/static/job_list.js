// The workers, the queue, and lists of jobs.

import { requestJson } from "./api.js";
import { $, h, renderTable, renderToggleGroup, setChildren } from "./dom.js";
import { formatCount, formatTime } from "./format.js";
import { renderCancelButton, renderProgress, renderState, startPolling } from "./polling.js";

const PAGE_SIZE = 50;
const FILTERS = [["mine", "Mine"], ["shared", "Shared with me"]];

function renderWorkers({ workers }) {
  if (!workers.length) return h("span", { class: "state failed" }, "no worker: its jobs wait");
  const descriptions = workers.map(({ device, dtype }) => `${device} in ${dtype}`);
  return `${formatCount(workers.length, "worker")}: ${descriptions.join(", ")}`;
}

const renderQueueTable = (queues) =>
  renderTable(["Model", "Workers", "Running", "Queued"],
    queues.map((queue) => [queue.model, renderWorkers(queue), queue.running, queue.queued]));

function renderJobTable(jobs, whose, user, runAction) {
  if (!jobs.length) return h("p", { class: "muted" }, "No jobs here. The explorer stores none.");
  const showsOwner = whose !== "mine";
  const columns = ["Job", ...(showsOwner ? ["Owner"] : []), "Kind", "Model", "Submitted", "State"];
  return renderTable([...columns, "", ""], jobs.map((job) => {
    const [id, isOwner] = [h("code", {}, job.id.slice(0, 8)), job.owner === user.name];
    return [
      isOwner || whose === "shared" ? h("a", { href: `#jobs/${job.id}` }, id) : id,
      ...(showsOwner ? [job.owner] : []),
      job.kind.replace("_", " "),
      job.model,
      formatTime(job.created),
      renderState(job),
      renderProgress(job),
      (isOwner || user.admin) && renderCancelButton(job, runAction),
    ];
  }));
}

export function showJobs(view, user, routeSignal) {
  let [whose, offset] = ["mine", 0];
  setChildren(view,
    h("h2", {}, "Queue and workers"),
    h("section", { id: "queue", "aria-label": "Queue and workers" }),
    h("div", { class: "flex-row" }, h("h2", {}, "Jobs"), h("div", { id: "job-filters" })),
    h("section", { id: "job-list", "aria-label": "Jobs" }));

  startPolling($("#queue"), routeSignal, async (signal) =>
    renderQueueTable(await requestJson("queue", { signal })));
  const runAction = startPolling($("#job-list"), routeSignal, async (signal) => {
    const jobs =
      await requestJson(`jobs?whose=${whose}&offset=${offset}&limit=${PAGE_SIZE + 1}`, { signal });
    const renderPageButton = (label, disabled, step) =>
      h("button",
        { disabled, onclick: () => runAction(() => (offset = Math.max(offset + step, 0))) },
        label);
    return [
      renderJobTable(jobs.slice(0, PAGE_SIZE), whose, user, runAction),
      (offset > 0 || jobs.length > PAGE_SIZE) && h("p", {},
        renderPageButton("Previous", !offset, -PAGE_SIZE), " ",
        renderPageButton("Next", jobs.length <= PAGE_SIZE, PAGE_SIZE)),
    ];
  });

  const filters = user.admin ? [...FILTERS, ["all", "Everyone's unfinished"]] : FILTERS;
  function selectFilter(filter) {
    renderToggleGroup($("#job-filters"), filters, filter, selectFilter);
    if (filter !== whose) runAction(() => ([whose, offset] = [filter, 0]));
  }
  selectFilter(whose);
}
