// HTTP requests to the service. A failure throws an Error whose message is fit for display.

import { h } from "./dom.js";
import * as session from "./session.js";

export async function request(path, { body, method, signal, token } = {}) {
  const response = await fetch(`v1/${path}`, {
    method: method ?? (body ? "POST" : "GET"),
    headers: { Authorization: `Bearer ${token ?? session.getToken()}` },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch(() => {
    signal?.throwIfAborted();
    throw new Error("The service does not respond. Check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401 && !token) session.expire();
  const { error } = await response.json().catch(() => ({}));
  signal?.throwIfAborted();
  const message = error?.message ?? `The service responded with status ${response.status}.`;
  throw Object.assign(new Error(message), { type: error?.type });
}

/** Throws once `signal` is aborted, so that a stale response is never used. */
export async function requestJson(path, options = {}) {
  const text = await (await request(path, options)).text();
  options.signal?.throwIfAborted();
  return text && JSON.parse(text, options.reviver);
}

/** Downloads through a blob URL, since a plain link cannot send the token. */
export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Returns a function that creates an AbortSignal and aborts the previous one. */
export function createSignalFactory() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}

/** Throws if `signal` has been aborted by the end. */
export async function sleep(milliseconds, signal) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  signal.throwIfAborted();
}
