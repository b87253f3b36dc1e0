"""A real Prometheus, with the shipped configuration and alerts, scrapes a worker under the compose file's load."""

import http.client
import json
import re
import shlex
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import yaml

from local_servers import run_temporary_prometheus
from polling import wait_until
from processes import RSM_COMMAND

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
TOKEN = "a-token-of-some-length"


def request_api(prometheus, path, **parameters):
    time.sleep(0.2)  # callers poll, and the results change only with a scrape
    connection = http.client.HTTPConnection(prometheus.address)
    try:
        connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
        body = json.load(connection.getresponse())
    finally:
        connection.close()
    assert body["status"] == "success", (parameters, body)
    return body["data"]


def query_values(prometheus, query):
    values = [series["value"][1] for series in request_api(prometheus, "query", query=query)["result"]]
    return [float(value) for value in values if value not in ("NaN", "+Inf")]


def get_firing_alerts(prometheus):
    labels = [alert["labels"] for alert in request_api(prometheus, "alerts")["alerts"] if alert["state"] == "firing"]
    return {(alert["alertname"], alert.get("graph")) for alert in labels}


def read_dashboard_queries(graph_name):
    panels = json.loads((DEPLOY / "grafana/dashboards/rsm-stream.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    variables = {"graph": graph_name, "__rate_interval": "20s", "job": "rsm-stream", "cluster": "", "namespace": ""}
    return [re.sub(r"\$(\w+)", lambda match: variables.get(match[1], match[0]), query) for query in queries]


def start_compose_load(kafka_address, graph_name):
    command = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["stream"]["command"]
    command = command.replace("${RATE:-500}", "500").replace("kafka:19092", kafka_address).replace("demo", graph_name)
    return subprocess.Popen([*RSM_COMMAND, *shlex.split(command)])


def test_every_dashboard_query_has_data_and_stopping_the_worker_fires_its_alerts(deployment, graph):
    worker = deployment.start_worker(graph, env={"RSM_HTTP_TOKEN": TOKEN}).wait_until_ready()
    with run_temporary_prometheus(f"127.0.0.1:{worker.port}") as prometheus:
        (prometheus.directory / "http_token").write_text(f"{TOKEN}\n")  # Prometheus reads it at each scrape
        wait_until(lambda: query_values(prometheus, "rsm_owned == 1"), "the first scrape")
        load_process, pending_queries = (
            start_compose_load(deployment.broker.address, graph.name),
            read_dashboard_queries(graph.name),
        )
        assert len(pending_queries) > 30

        def do_all_queries_have_data():
            assert load_process.poll() is None
            while pending_queries and query_values(prometheus, pending_queries[0]):
                pending_queries.pop(0)
            return not pending_queries

        try:
            wait_until(do_all_queries_have_data, "the dashboard's queries", 300)
        finally:
            load_process.kill()
            load_process.wait()
            print("queries without data:", pending_queries)

        assert request_api(prometheus, "label/graph/values") == [graph.name]
        assert get_firing_alerts(prometheus) == set()
        worker.stop()
        expected = {("RsmNoOwner", graph.name), ("RsmNoWorker", None)}
        wait_until(lambda: get_firing_alerts(prometheus) >= expected, "the alerts", 180)
        (rules,) = (group["rules"] for group in request_api(prometheus, "rules")["groups"])
        assert {rule["health"] for rule in rules} == {"ok"}
