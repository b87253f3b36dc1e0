"""The dashboard never mixes graphs of one name from different deployments."""

import json
import re

from generated.dashboard import render_dashboard


def test_every_metric_is_selected_by_job_cluster_namespace_and_graph():
    dashboard = json.loads(render_dashboard())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ()))
    selectors = set(re.findall(r"rsm_\w+(\{.*?\})?", queries))
    assert selectors == {'{job="$job", cluster="$cluster", namespace="$namespace", graph="$graph"}'}
    assert set(re.findall(r" on \((.*?)\)", queries)) == {"job, cluster, namespace, instance"}
    variables = [variable["name"] for variable in dashboard["templating"]["list"]]
    assert variables == ["source", "job", "cluster", "namespace", "graph"]
