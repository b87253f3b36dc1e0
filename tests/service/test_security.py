import asyncio
import re
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock
from urllib.parse import quote

import pytest
from confluent_kafka import admin

from local_servers import find_free_port, run_temporary_kafka, run_temporary_redis
from polling import wait_until
from processes import run_rsm, to_json_lines
from rsm_stream.backends.base import GraphTopics
from rsm_stream.backends.kafka import connector
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.backends.kafka.topics import find_configuration_problems
from rsm_stream.errors import NonRetriableError
from rsm_stream.settings import ConnectionSettings
from service.broker import BrokerClient, wait_for_results
from service.driver import Deployment, GraphClient
from service.streams import generate_events

SECURITY_PAGE = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
SECRET = "s3cr3t"  # part of every password here, however it is encoded
PASSWORD, WRONG_PASSWORD = f"{SECRET}/p@ss", f"not-{SECRET}"
GRAPHS, GROUP = ("shop", "shop-2"), "rsm-stream"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A directory of keys and certificates: a CA, a server and a client signed by it, and an untrusted CA."""
    directory = tmp_path_factory.mktemp("certificates")
    authority = ["-addext", "keyUsage=keyCertSign"]
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    server = [*signed, "-addext", "subjectAltName=IP:127.0.0.1"]
    for name, options in {"ca": authority, "server": server, "rsm": signed, "untrusted": authority}.items():
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.crt", *options]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        (directory / f"{name}.pem").write_text(
            "".join((directory / f"{name}.{suffix}").read_text() for suffix in ("key", "crt"))
        )
    return directory


@pytest.fixture(scope="module")
def secured_servers(pem):
    """Servers that give the user `rsm` only the ACLs of docs/security.md. The tests use their plaintext ports."""
    ports = {name: find_free_port() for name in ("MUTUAL", "LOGIN", "CLEAR", "redis")}
    listeners = ",".join(f"{name}://127.0.0.1:{ports[name]}" for name in ("MUTUAL", "LOGIN", "CLEAR"))
    modules = "org.apache.kafka.common.security"
    plain = f'{modules}.plain.PlainLoginModule required user_rsm="{PASSWORD}" user_nobody="{PASSWORD}";'
    kafka_settings = {
        "listeners": listeners,
        "advertised.listeners": listeners,
        "listener.security.protocol.map": "MUTUAL:SSL,LOGIN:SASL_SSL,CLEAR:SASL_PLAINTEXT",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": pem / "server.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": pem / "ca.crt",
        "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.login.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.login.plain.sasl.jaas.config": plain,
        "listener.name.login.scram-sha-256.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        "listener.name.login.scram-sha-512.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        "listener.name.clear.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.clear.plain.sasl.jaas.config": plain,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    (rule,) = re.findall(r"^user (rsm .*)$", SECURITY_PAGE, re.MULTILINE)
    redis_settings = {
        "tls-port": ports["redis"],
        "tls-cert-file": pem / "server.crt",
        "tls-key-file": pem / "server.key",
        "tls-ca-cert-file": pem / "ca.crt",
        "tls-auth-clients": "optional",
        "user": [rule.replace("PASSWORD", PASSWORD), f"reader on >{PASSWORD} ~* +@read +ping +info"],
    }
    with (
        run_temporary_kafka(kafka_settings, native=True) as kafka,
        run_temporary_redis(redis_settings, native=True) as redis,
    ):
        broker = BrokerClient(kafka.address)
        grant_acls(broker.admin, GRAPHS)
        add_scram_logins(broker.admin)
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        yield SimpleNamespace(kafka=kafka, redis=redis, addresses=addresses, pem=pem)


def grant_acls(client, graphs, excluded_operations=()):
    resource_types = {"Topic": "TOPIC", "Group": "GROUP", "TransactionalId": "TRANSACTIONAL_ID"}
    bindings = [
        admin.AclBinding(
            resource_types[resource_type], name.replace("NAME", graph), "LITERAL", "User:rsm", "*", operation, "ALLOW"
        )
        for resource_type, name, operations in re.findall(
            r"^\| (\w+) \| `(.+?)` \| ([\w, ]+) \|$", SECURITY_PAGE, re.MULTILINE
        )
        for operation in operations.replace("Configs", "_Configs").split(", ")
        for graph in graphs
        if operation not in excluded_operations
    ]
    wait_for_results(client.create_acls(list(set(bindings))))


def add_scram_logins(client):
    for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
        login = admin.UserScramCredentialUpsertion("rsm", admin.ScramCredentialInfo(mechanism, 4096), PASSWORD.encode())
        wait_for_results(client.alter_user_scram_credentials([login]))


def build_environment(
    secured_servers, listener="LOGIN", redis_user="rsm", redis_password=PASSWORD, redis_ca="ca.crt", **overrides
):
    """Return valid RSM_* variables with `overrides` applied. File names are relative to the certificate directory."""
    login = f"{redis_user}:{quote(redis_password, safe='')}"
    redis_address = secured_servers.addresses["redis"]
    settings = {
        "kafka": secured_servers.addresses[listener],
        "kafka_ca_file": "ca.crt",
        "kafka_username": "rsm",
        "kafka_password": PASSWORD,
        "redis": f"rediss://{login}@{redis_address}/0?ssl_ca_certs={secured_servers.pem / redis_ca}",
    } | overrides
    return {
        f"RSM_{name.upper()}": str(secured_servers.pem / value) if name.endswith("_file") else value
        for name, value in settings.items()
        if value is not None
    }


NO_LOGIN = {"kafka_username": None, "kafka_password": None}
AUTH_METHODS = {
    "client certificate": {"listener": "MUTUAL", "kafka_cert_file": "rsm.crt", "kafka_key_file": "rsm.key", **NO_LOGIN},
    "PLAIN": {},
    "PLAIN without TLS": {"listener": "CLEAR", "kafka_ca_file": None},
    "SCRAM-SHA-256": {"kafka_sasl_mechanism": "SCRAM-SHA-256"},
    "SCRAM-SHA-512": {"kafka_sasl_mechanism": "SCRAM-SHA-512"},
}


@pytest.fixture
def deployment(secured_servers, tmp_path):
    with Deployment(secured_servers.kafka, secured_servers.redis, tmp_path) as deployment:
        deployment.flags, deployment.group = [], GROUP  # workers and commands read the addresses from RSM_* variables
        yield deployment


@pytest.fixture(scope="module")
def sent_events_log():
    return []


@pytest.mark.parametrize("method", AUTH_METHODS)
def test_service_runs_with_each_authentication_method(secured_servers, deployment, sent_events_log, method):
    graph, events = GraphClient(deployment, GRAPHS[0]), generate_events(100, prefix=method)
    worker = deployment.start_worker(
        graph, env=build_environment(secured_servers, **AUTH_METHODS[method])
    ).wait_until_ready()
    assert worker.request(f"/v1/graphs/{graph.name}/events", to_json_lines(events) + "nonsense").status == 202
    sent_events_log += events
    graph.sent_events = sent_events_log
    graph.assert_consistent()
    response_text = worker.request("/metrics").text + worker.request("/readyz").text + worker.request("/").text
    worker.stop()
    assert SECRET not in response_text + worker.log


def test_documented_acls_suffice_for_every_command(secured_servers, deployment):
    graph, env = GraphClient(deployment, GRAPHS[1]), build_environment(secured_servers)
    env["RSM_REDIS"] += f"&ssl_certfile={secured_servers.pem / 'rsm.pem'}"
    deployment.broker.create_topic(graph.predictions_topic)  # not compacted, so the service has to change it
    graph.sent_events = generate_events()
    assert graph.run_rsm("send", "-", stdin=to_json_lines(graph.sent_events), env=env).returncode == 0
    worker = deployment.start_worker(graph, env=env).wait_until_ready()
    for command in (["status"], ["resume"], ["rebuild", "--yes"], ["verify"]):
        result = graph.run_rsm(*command, env=env)
        assert result.returncode == 0, result.stderr
        assert SECRET not in result.stdout + result.stderr
    graph.assert_consistent()
    worker.stop()
    denied = {entry["object"] for entry in deployment.redis.acl_log() if entry["username"] == "rsm"}
    assert denied <= {"client|setinfo"}  # redis-py sends it to Redis 7.2 and later, and tolerates a denial


MISCONFIGURATIONS = {
    "PLAIN password": ({"kafka_password": WRONG_PASSWORD}, "did not accept --kafka-username"),
    "SCRAM password": (
        {"kafka_password": WRONG_PASSWORD, **AUTH_METHODS["SCRAM-SHA-512"]},
        "did not accept --kafka-user",
    ),
    "mechanism": ({**AUTH_METHODS["PLAIN without TLS"], **AUTH_METHODS["SCRAM-SHA-256"]}, "--kafka-sasl-mechanism"),
    "Kafka CA": ({"kafka_ca_file": "untrusted.crt"}, "--kafka-ca-file"),
    "key alone": ({"kafka_ca_file": None, "kafka_key_file": "rsm.key"}, "needs --kafka-cert-file"),
    "Kafka rights": ({"kafka_username": "nobody"}, "docs/security.md"),
    "Redis password": ({"redis_password": WRONG_PASSWORD}, "did not accept the user name and password"),
    "Redis CA": ({"redis_ca": "untrusted.crt"}, "ssl_ca_certs"),
    "Redis URL": ({"redis": f"redis://rsm:{PASSWORD}@127.0.0.1:1"}, "Percent-encode"),
    "Redis URL that parses": ({"redis": f"redis://127.0.0.1:1/{SECRET}@127.0.0.1:1"}, "Percent-encode"),
}


@pytest.mark.parametrize("case", MISCONFIGURATIONS)
def test_invalid_credentials_exit_with_one_error_line(secured_servers, deployment, case):
    overrides, expected_text = MISCONFIGURATIONS[case]
    worker = deployment.start_worker(
        GraphClient(deployment, GRAPHS[0]), env=build_environment(secured_servers, **overrides)
    )
    assert worker.wait_for_exit() == 1
    assert [expected_text in line for line in worker.log.splitlines() if " INFO " not in line] == [True]
    assert SECRET not in worker.log


def test_read_only_redis_user_error_refers_to_security_docs(secured_servers, deployment):
    worker = deployment.start_worker(
        GraphClient(deployment, GRAPHS[0]), env=build_environment(secured_servers, redis_user="reader")
    )
    assert worker.wait_for_exit() == 1
    assert "docs/security.md" in worker.log.splitlines()[-1]


def test_unauthorized_graph_is_isolated_and_runs_once_authorized(secured_servers, deployment):
    allowed, denied = GraphClient(deployment, GRAPHS[0]), deployment.create_graph()
    worker = deployment.start_worker(allowed, denied, env=build_environment(secured_servers))
    worker.wait_until_unready("denied access")
    wait_until(lambda: worker.is_owner_of(allowed.name), "the allowed graph to run")
    grant_acls(deployment.broker.admin, [denied.name])
    wait_until(lambda: worker.is_owner_of(denied.name), "the denied graph to run")
    worker.stop()


@pytest.mark.parametrize("certificate", [None, "untrusted.pem"])
def test_missing_or_untrusted_client_certificate_gives_tls_error(secured_servers, certificate):
    result = run_rsm(
        "send", "-", env=build_environment(secured_servers, "MUTUAL", kafka_cert_file=certificate, **NO_LOGIN)
    )
    assert result.returncode == 1
    assert ["TLS" in line for line in result.stderr.splitlines()] == [True]


def test_revoked_credentials_appear_in_readyz_without_the_secret(secured_servers, deployment):
    workers = [
        deployment.start_worker(
            GraphClient(deployment, GRAPHS[0]), env=build_environment(secured_servers)
        ).wait_until_ready()
        for _ in range(2)
    ]
    owner, standby = workers
    deployment.redis.execute_command("ACL SETUSER rsm off")
    try:
        deployment.redis.client_kill_filter(user="rsm")
        standby.wait_until_unready("did not accept the user name")
        assert SECRET not in standby.request("/readyz").text + standby.log + owner.log
    finally:
        deployment.redis.execute_command("ACL SETUSER rsm on")


def test_wrong_password_is_reported_despite_an_unresponsive_bootstrap_address(secured_servers, deployment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = f"127.0.0.1:{listener.getsockname()[1]},{secured_servers.addresses['LOGIN']}"
        env = build_environment(secured_servers, kafka=addresses, kafka_password=WRONG_PASSWORD)
        worker = deployment.start_worker(GraphClient(deployment, GRAPHS[0]), env=env)
        assert worker.wait_for_exit() == 1
    assert "did not accept --kafka-username" in worker.log


@pytest.mark.parametrize(
    ("denied_operations", "expected_advice"),
    [(["Alter_Configs"], "grant AlterConfigs"), (["Alter_Configs", "Describe_Configs"], "Grant DescribeConfigs")],
)
def test_denied_topic_configuration_is_reported_and_stops_nothing(
    secured_servers, deployment, graph, denied_operations, expected_advice
):
    broker, env = deployment.broker, build_environment(secured_servers)
    grant_acls(broker.admin, [graph.name], excluded_operations=denied_operations)
    describe_events = admin.AclBinding(
        "TOPIC", graph.events_topic, "LITERAL", "User:rsm", "*", "DESCRIBE_CONFIGS", "ALLOW"
    )
    if "Describe_Configs" not in denied_operations:
        wait_for_results(broker.admin.create_acls([describe_events]))
    broker.create_topic(graph.events_topic)
    for topic in (graph.predictions_topic, graph.rejected_topic):
        broker.create_topic(topic, settings={"max.message.bytes": "2000"})
    graph.sent_events = generate_events()
    result = graph.run_rsm("send", "-", stdin=to_json_lines(graph.sent_events), env=env)
    assert (result.returncode, "retention.ms=-1" in result.stderr) == (0, True)
    broker.produce(graph.events_topic, [b"x" * 3000])
    worker = deployment.start_worker(graph, env=env)
    graph.assert_consistent()
    assert broker.read_messages(graph.rejected_topic)
    login = {"kafka_username": "rsm", "kafka_password": PASSWORD}
    cluster = KafkaCluster(ConnectionSettings(kafka=secured_servers.addresses["CLEAR"], **login))
    events_problem, predictions_problem = asyncio.run(
        find_configuration_problems(cluster, GraphTopics.from_graph_name(graph.name))
    )
    assert all(text in events_problem for text in (graph.events_topic, "retention.ms=-1", expected_advice))
    assert "cleanup.policy=compact" in predictions_problem
    assert worker.log.count(events_problem) == worker.log.count(predictions_problem) == 1
    assert events_problem in graph.run_rsm("status", env=env).stdout
    worker.stop()


@pytest.fixture
def create_connection(monkeypatch):
    """Replaces the network with a broker on loopback that advertises the host broker.invalid."""
    metadata = SimpleNamespace(brokers=[(1, "broker.invalid", 9092, None)])
    mock = AsyncMock(
        side_effect=lambda host, port, **_: Mock(host=host, port=port, send=AsyncMock(return_value=metadata))
    )
    monkeypatch.setattr(connector, "create_conn", mock)
    return mock


@pytest.mark.parametrize(
    ("addresses", "expected_hosts"),
    [("broker.invalid:9092", []), ("127.0.0.1:9092,broker.invalid:9092", []), ("[::1]:9092", ["::1"])],
)
def test_cleartext_password_is_rejected_before_connecting_to_non_loopback_host(
    create_connection, addresses, expected_hosts
):
    connections = ConnectionSettings(kafka=addresses, kafka_username="rsm", kafka_password=PASSWORD)
    with pytest.raises(NonRetriableError, match=r"to broker\.invalid.*--kafka-allow-cleartext-password"):
        asyncio.run(KafkaCluster(connections).ping())
    assert [call.args[0] for call in create_connection.call_args_list] == expected_hosts


@pytest.mark.parametrize(
    "settings",
    [{"kafka_allow_cleartext_password": True}, {"kafka_tls": True}, {"kafka_sasl_mechanism": "SCRAM-SHA-256"}],
)
def test_login_beyond_loopback_is_allowed_with_opt_in_tls_or_scram(create_connection, settings):
    connections = ConnectionSettings(
        kafka="broker.invalid:9092", kafka_username="rsm", kafka_password=PASSWORD, **settings
    )
    asyncio.run(KafkaCluster(connections).ping())
    assert [call.args for call in create_connection.call_args_list] == [("broker.invalid", 9092)]
