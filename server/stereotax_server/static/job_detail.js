// The page of one job: its status and its tables.

import { createSignalFactory, download, request, requestJson } from "./api.js";
import { h, renderAlert, renderTable, renderToggleGroup, setChildren } from "./dom.js";
import { formatCount, formatSignificant, formatTime, renderText } from "./format.js";
import { renderCancelButton, renderProgress, renderState, startPolling } from "./polling.js";

const PAGE_SIZE = 100;
const MAX_TEXT_LENGTH = 400;
const FORMATS = { csv: "CSV", parquet: "Parquet", json: "JSON" };

/** An integer above 2⁵³ would lose digits as a number. */
const reviver = (_, value, context) =>
  Math.abs(value) >= 2 ** 53 && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;

function renderValue(value) {
  if (value === null) return "";
  if (typeof value === "string") {
    const ellipsis =
      value.length > MAX_TEXT_LENGTH && h("span", { class: "muted" }, " … (truncated)");
    return [renderText(value.slice(0, MAX_TEXT_LENGTH)), ellipsis];
  }
  if (typeof value === "object") return renderValue(JSON.stringify(value));
  const isExact = typeof value !== "number" || Number.isInteger(value);
  return h("span", { class: "number", title: !isExact && value },
    isExact ? `${value}` : formatSignificant(value, 6));
}

function renderTables({ id, tables }, runAction) {
  const [tabs, rows, nextSignal] = [h("div"), h("div"), createSignalFactory()];
  const getPath = (name) => `jobs/${id}/tables/${encodeURIComponent(name)}`;

  async function openTable(name, offset = 0) {
    const signal = nextSignal();
    renderToggleGroup(tabs, tables.map((name) => [name, name]), name, openTable);
    const renderPageButton = (label, disabled, newOffset) =>
      h("button", { disabled, onclick: () => openTable(name, newOffset) }, label);
    const downloadTable = (format) =>
      download(`${getPath(name)}?format=${format}`, `${id.slice(0, 8)}-${name}.${format}`);
    try {
      const page = await requestJson(`${getPath(name)}/rows?offset=${offset}&limit=${PAGE_SIZE}`,
        { signal, reviver });
      const stop = offset + page.rows.length;
      setChildren(rows,
        h("p", { class: "flex-row" },
          h("span", {}, page.total > PAGE_SIZE && [
            renderPageButton("Previous", !offset, offset - PAGE_SIZE), " ",
            renderPageButton("Next", stop === page.total, stop), ` ${offset + 1}–${stop} of `,
          ], formatCount(page.total, "row")),
          h("span", {}, "Download", Object.entries(FORMATS).map(([format, label]) =>
            [" ", h("button", { onclick: () => runAction(() => downloadTable(format)) }, label)]))),
        renderTable(page.columns.map(renderText), page.rows.map((row) => row.map(renderValue))));
    } catch (error) {
      if (!signal.aborted) setChildren(rows, renderAlert(error.message));
    }
  }

  openTable(tables.find((name) => name !== "prompts") ?? tables[0]);
  return [tabs, rows];
}

function renderSummary(job, user, runAction) {
  const { name, revision, device, dtype } = job.model_info;
  const details = {
    State: [renderState(job), " ", renderProgress(job)],
    Kind: job.kind.replace("_", " "),
    Model: `${name}, revision ${revision.slice(0, 12)}, on ${device} in ${dtype}`,
    Submitted: `${formatTime(job.created)} by ${job.owner}`,
    "In Python": h("code", {}, `sx.connect().job("${job.id}").wait()`),
  };
  const downloadSpec = () => download(`jobs/${job.id}/spec`, `${job.id.slice(0, 8)}-spec.json`);
  const deleteJob = async () => {
    if (!confirm("Delete this job and its tables permanently?")) return;
    await request(`jobs/${job.id}`, { method: "DELETE" });
    location.hash = "jobs";
  };
  const isOwner = job.owner === user.name;
  return [
    h("div", { class: "flex-row" },
      h("h1", {}, "Job ", h("code", {}, job.id.slice(0, 8))),
      h("span", {},
        h("button", { onclick: () => runAction(downloadSpec) }, "Download spec"), " ",
        isOwner && job.ended
          && h("button", { "data-delete": true, onclick: () => runAction(deleteJob) }, "Delete"),
        (isOwner || user.admin) && renderCancelButton(job, runAction))),
    h("dl", {}, Object.entries(details).map(([term, description]) =>
      [h("dt", {}, term), h("dd", {}, description)])),
    job.error && renderAlert(job.error.message),
  ];
}

export function showJob(view, user, id, routeSignal) {
  const [status, result] = [h("section"), h("section", { "aria-label": "Tables" })];
  let job;
  setChildren(view, status, result);
  const runAction = startPolling(status, routeSignal, async (signal) => {
    if (!job?.ended) job = await requestJson(`jobs/${id}`, { signal });
    if (job.state === "done" && !result.firstChild) {
      setChildren(result, renderTables(job, runAction));
    }
    return renderSummary(job, user, runAction);
  });
}
