// The service's HTTP API, as /openapi.json describes it. Paths are relative, so a proxy may add a prefix.

import { state } from "./store.js";

const TOKEN_STORAGE_KEY = "rsm-token"; // stored per tab, and never in the URL

export class ApiError extends Error {
  /** `status` is 0 when the service did not respond. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN_STORAGE_KEY, token);

export async function requestJson(path, { body, signal, as = "json" } = {}) {
  // A header holds bytes, and the service reads them as UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(TOKEN_STORAGE_KEY) ?? ""));
  const headers = {
    ...(token && { Authorization: `Bearer ${token}` }),
    ...(body && { "Content-Type": "application/json" }),
  };
  let response;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers,
      signal,
    });
    if (response.ok) return await response[as]();
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(0, "The service does not answer.");
  }
  const errorBody = await response.json().catch(() => ({}));
  throw new ApiError(response.status, errorBody.error ?? errorBody.rejections?.[0].reason ?? `HTTP ${response.status}`);
}

export function requestGraph(path, { query, ...options } = {}) {
  const suffix = query ? `?${new URLSearchParams(query)}` : "";
  return requestJson(`v1/graphs/${encodeURIComponent(state.graph)}${path}${suffix}`, options);
}

/** Wraps `action(signal)` so that each call aborts the previous one and discards its result. */
export function cancelPrevious(action, onError) {
  let controller;
  return async () => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    try {
      await action(signal);
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ApiError)) throw error;
      onError(error);
    }
  };
}

/** Wraps `action` so that calls during a run coalesce into one further run. Slow requests are never aborted. */
export function coalesceCalls(action) {
  let isRunning = false;
  let isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isPending) {
        isPending = false;
        await action();
      }
    } finally {
      isRunning = false;
    }
  };
}
