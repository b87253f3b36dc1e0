"""The files in deploy/, checked by tools that run without a Docker engine, a cluster or Grafana."""

import os
import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from generated import ROOT, render_files
from local_servers.kafka import KAFKA_VERSION
from local_servers.programs import PROMTOOL
from rsm_stream.cli.options import SETTINGS_TYPES, get_struct_fields
from rsm_stream.streaming.metrics import METRIC_DEFINITIONS

DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
(ALERTS,) = (group["rules"] for group in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"])
SECRETS = {"RSM_HTTP_TOKEN": "t" * 32, "REDIS_PASSWORD": "r" * 32, "GRAFANA_PASSWORD": "g" * 32}


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require_tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture
def compose_command(tmp_path):
    """The `docker-compose config` command for a copy of compose.yaml, which has no .env beside it."""
    (tmp_path / "deploy").mkdir()
    return [
        require_tool("docker-compose"),
        "--file",
        shutil.copy(DEPLOY / "compose.yaml", tmp_path / "deploy"),
        "config",
    ]


def test_generated_files_are_current():
    assert [path.name for path, text in render_files().items() if path.read_text() != text] == [], "run make generated"


def test_prometheus_accepts_its_configuration_and_the_alerts_pass_their_tests(tmp_path):
    """The compose entrypoint runs with its paths redirected, and with promtool in place of Prometheus."""
    *shell, script = SERVICES["prometheus"]["entrypoint"]
    script = script.replace("$$", "$").replace("/tmp", str(tmp_path))
    script = script.replace("/etc/prometheus", str(DEPLOY / "prometheus"))
    script = re.sub(r"exec prometheus --config.file=(\S+).*", rf"{PROMTOOL.ensure_installed()} check config \1", script)
    assert "alerts.yml" in run_command(*shell, script, env=os.environ | SECRETS)
    assert (tmp_path / "http_token").read_text().strip() == SECRETS["RSM_HTTP_TOKEN"]
    run_command(PROMTOOL.ensure_installed(), "test", "rules", DEPLOY / "prometheus/alerts_test.yml")


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_alert_has_test_and_runbook_entry_and_uses_defined_metrics(alert):
    name = alert["alert"]
    tests = yaml.safe_load((DEPLOY / "prometheus/alerts_test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"] if case["alertname"] == name]
    assert {bool(case["exp_alerts"]) for case in cases} == {True, False}
    assert alert["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
    assert f"\n## {name}\n" in (ROOT / "docs/runbook.md").read_text()
    metric_names = {re.sub("_(bucket|count)$", "", metric) for metric in re.findall(r"rsm_\w+", alert["expr"])}
    assert set() < metric_names <= {metric.name for metric in METRIC_DEFINITIONS}


def test_compose_accepts_its_file(compose_command):
    services = yaml.safe_load(run_command(*compose_command, env=os.environ | SECRETS))["services"]
    assert services["worker"]["environment"]["RSM_REDIS"] == f"redis://:{SECRETS['REDIS_PASSWORD']}@redis:6379"
    assert services["prometheus"]["environment"]["RSM_HTTP_TOKEN"] == SECRETS["RSM_HTTP_TOKEN"]


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_secret(compose_command, missing):
    result = subprocess.run(compose_command, env=os.environ | SECRETS | {missing: ""}, capture_output=True, text=True)
    assert result.returncode != 0
    assert "make up" in result.stderr


def test_compose_publishes_on_loopback_and_mounts_existing_paths():
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}
    mounts = [volume.split(":")[0] for service in SERVICES.values() for volume in service.get("volumes", ())]
    assert {any((DEPLOY / mount).iterdir()) for mount in mounts if mount.startswith(".")} == {True}
    assert SERVICES["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"


def test_environment_variables_are_known_settings():
    files = [ROOT / "Dockerfile", DEPLOY / "compose.yaml", *DEPLOY.glob("kubernetes/*")]
    variable_names = {name for file in files for name in re.findall(r"RSM_[A-Z_]+", file.read_text())}
    assert (
        set()
        < variable_names
        <= {
            f"RSM_{field.name.upper()}"
            for settings_type in SETTINGS_TYPES
            for field in get_struct_fields(settings_type)
        }
    )


def test_kubernetes_manifests_match_api_schema():
    directory = DEPLOY / "kubernetes"
    for name in yaml.safe_load((directory / "kustomization.yaml").read_text())["resources"]:
        assert kubernetes_validate.validate(yaml.safe_load((directory / name).read_text()), "1.34", strict=True)


def test_the_pod_monitor_scrapes_the_workers_with_their_token():
    pod = yaml.safe_load((DEPLOY / "kubernetes/deployment.yaml").read_text())["spec"]["template"]
    monitor = yaml.safe_load((DEPLOY / "kubernetes/pod-monitor.yaml").read_text())["spec"]
    (worker,), (endpoint,) = pod["spec"]["containers"], monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert endpoint["port"] == worker["ports"][0]["name"]
    assert endpoint["authorization"]["credentials"] == worker["envFrom"][1]["secretRef"] | {"key": "RSM_HTTP_TOKEN"}


def test_kustomize_sets_worker_image_and_settings():
    resources = {
        item["kind"]: item
        for item in yaml.safe_load_all(run_command(require_tool("kubectl"), "kustomize", DEPLOY / "kubernetes"))
    }
    (worker,) = resources["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert worker["image"].startswith("registry.example.com/rsm-stream:")
    assert worker["envFrom"][0]["configMapRef"]["name"] == resources["ConfigMap"]["metadata"]["name"]


def test_the_dockerfile_passes_a_linter():
    assert run_command(require_tool("dockerfile-utils"), "lint", ROOT / "Dockerfile") == ""
