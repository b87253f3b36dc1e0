// The status bar: rate, lag, latency and live accuracy.

import { formatCount, formatCountWithNoun, formatDuration, formatPercent, getById } from "./dom.js";
import { state, subscribe } from "./store.js";

const WINDOW_MS = 5000;

export function initStatusBar() {
  let samples = [];
  const setMetric = (id, textContent, title) => Object.assign(getById(id), { textContent, title });

  subscribe(["status", "pollError"], () => {
    const { status, pollError } = state;
    const [textContent, className] = getConnectionStatus(status, pollError);
    if (getById("connection-status").textContent !== textContent)
      Object.assign(getById("connection-status"), { textContent, className });
    if (pollError || status.problem) {
      samples = [];
      for (const id of ["rate", "lag", "latency", "live-accuracy"]) setMetric(id, "–", "");
      return;
    }
    const latest = { ...status, at: performance.now() };
    samples = [...samples.filter((old) => latest.at - old.at < WINDOW_MS && old.events <= latest.events), latest];
    const [oldest] = samples;
    if (oldest !== latest)
      setMetric(
        "rate",
        `${formatCount((1000 * (latest.events - oldest.events)) / (latest.at - oldest.at))} /s`,
        "Events a second",
      );
    setMetric("lag", formatCount(latest.lag), "Events not read yet");
    const baseline = oldest === latest ? { timed_events: 0, latency_sum_s: 0 } : oldest;
    const [eventCount, seconds] = [
      latest.timed_events - baseline.timed_events,
      latest.latency_sum_s - baseline.latency_sum_s,
    ];
    if (eventCount > 0)
      setMetric("latency", formatDuration(seconds / eventCount), "The mean time from an event to its checkpoint");
    if (latest.live_accuracy === null)
      setMetric("live-accuracy", "–", "No label has yet arrived for a node that had a prediction");
    else
      setMetric(
        "live-accuracy",
        formatPercent(latest.live_accuracy),
        `Of the last ${formatCountWithNoun(latest.recent_labels, "label")}, the share that had been predicted`,
      );
  });
}

function getConnectionStatus(status, pollError) {
  if (pollError) return [pollError.status === 401 ? "Locked" : "Offline", "bad"];
  if (status.problem) return ["Waiting", ""];
  return [status.at_rest ? "At rest" : "Live", "good"];
}
