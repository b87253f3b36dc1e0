"""Test graphs with known classes."""

import random

from processes import to_json_lines

MARKUP_CLASS = '<img src=x onerror="window.ran=1">'
MARKUP_ID = "<img src=y onerror='window.ran=1'>"
CLASSES = ["fraud", "ok", MARKUP_CLASS]
SPECIAL_CHARACTER_IDS = [MARKUP_ID, "..", "__proto__", "a/b?c#d %2F é"]
ACCOUNT_COUNT = 120
MISLABELLED_ID = "n0"  # its neighbours are "fraud", but it is labelled "ok"


def generate_small_graph():
    """Account n has class n % 3, and every second one is labelled. `region` is predictive; `coin` is noise."""
    rng, events = random.Random(1), []
    for n in range(ACCOUNT_COUNT):
        features = {"region": ["north", "south", "west"][n % 3 if rng.random() < 0.8 else rng.randrange(3)]}
        features |= {"coin": rng.random() < 0.5, "age": rng.gauss(40 + 5 * (n % 3), 10), "<b>tag</b>": ["<i>", str(n)]}
        label = "ok" if f"n{n}" == MISLABELLED_ID else CLASSES[n % 3] if n % 2 == 0 else None
        events.append({"op": "node", "id": f"n{n}", "type": "account", "features": features, "label": label})
        for _ in range(3):
            target = rng.randrange(n % 3, ACCOUNT_COUNT, 3) if rng.random() < 0.85 else rng.randrange(ACCOUNT_COUNT)
            events.append({"op": "edge", "src": f"n{n}", "dst": f"n{target}", "type": "pays"})
    events.append({"op": "node", "id": "device", "type": "device"})
    events += [{"op": "edge", "src": f"n{n}", "dst": "device", "type": "<u>uses</u>"} for n in (3, 6, 9)]
    for node_id in SPECIAL_CHARACTER_IDS:
        events += [{"op": "node", "id": node_id, "type": "account"}, {"op": "edge", "src": node_id, "dst": "n2"}]
    return events


def generate_large_graph(account_count=11_000):
    """Too large to draw or copy whole: a ring in two halves, and a hub with 300 leaves."""
    events = [{"op": "node", "id": node_id, "type": "account"} for node_id in ("hub", *map(str, range(account_count)))]
    events += [{"op": "label", "id": n, "label": CLASSES[2 * n // account_count]} for n in range(0, account_count, 5)]
    events += [{"op": "edge", "src": n, "dst": (n + 1) % account_count} for n in range(account_count)]
    return events + [{"op": "edge", "src": "hub", "dst": f"leaf{n}"} for n in range(300)]


def post_events_and_wait(worker, graph, events):
    expected_count = worker.get_metric("rsm_events_total", graph) + len(events)
    assert worker.request(f"/v1/graphs/{graph}/events", to_json_lines(events)).status == 202
    worker.wait_until_at_rest(graph, expected_count)
