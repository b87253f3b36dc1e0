import asyncio
import socket

import pytest
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from local_servers import LocalRedis, ServerError, find_free_port, run_temporary_kafka, run_temporary_redis
from local_servers.programs import REDIS_SERVER
from local_servers.runners import ProcessRunner


async def send_in_transaction(address, topic, value, *, commit=True, **security):
    admin = AIOKafkaAdminClient(bootstrap_servers=address, **security)
    await admin.start()
    await admin.create_topics([NewTopic(topic, 1, 1)])  # the service's Kafka module turns off automatic creation
    await admin.close()
    async with AIOKafkaProducer(bootstrap_servers=address, transactional_id=topic, **security) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(topic, value)
        await (producer.commit_transaction() if commit else producer.abort_transaction())


async def read_first_committed(address, topic):
    consumer = AIOKafkaConsumer(
        topic, bootstrap_servers=address, group_id=topic, isolation_level="read_committed", auto_offset_reset="earliest"
    )
    async with asyncio.timeout(60), consumer:
        return (await consumer.getone()).value


def test_kafka_shows_committed_transactions_and_hides_aborted_ones(kafka, graph_name):
    asyncio.run(send_in_transaction(kafka.address, graph_name, b"aborted", commit=False))
    asyncio.run(send_in_transaction(kafka.address, graph_name, b"committed"))

    assert asyncio.run(read_first_committed(kafka.address, graph_name)) == b"committed"


def test_kafka_transaction_survives_sigkill():
    with run_temporary_kafka() as kafka:
        asyncio.run(send_in_transaction(kafka.address, "events", b"kept"))
        kafka.kill()
        assert not kafka.is_running()
        kafka.start()

        assert asyncio.run(read_first_committed(kafka.address, "events")) == b"kept"


def test_kafka_appends_listener_to_defaults():
    address = f"127.0.0.1:{find_free_port()}"
    settings = {
        "listeners": f"LOGIN://{address}",
        "advertised.listeners": f"LOGIN://{address}",
        "listener.security.protocol.map": "LOGIN:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.login.plain.sasl.jaas.config": (
            'org.apache.kafka.common.security.plain.PlainLoginModule required user_ada="secret";'
        ),
    }
    login = {"security_protocol": "SASL_PLAINTEXT", "sasl_plain_username": "ada", "sasl_plain_password": "secret"}
    with run_temporary_kafka(settings, native=True) as kafka:
        asyncio.run(send_in_transaction(address, "events", b"signed in", **login))

        assert asyncio.run(read_first_committed(kafka.address, "events")) == b"signed in"


def test_redis_is_persistent_and_never_evicts(redis_server):
    with redis.from_url(redis_server.url, decode_responses=True) as client:
        settings = client.config_get("appendonly", "appendfsync", "maxmemory-policy")

    assert settings == {"appendonly": "yes", "appendfsync": "everysec", "maxmemory-policy": "noeviction"}


def test_redis_data_survives_restart():
    with run_temporary_redis() as server, redis.from_url(server.url) as client:
        client.set("key", "kept")
        server.stop()
        with pytest.raises(redis.ConnectionError):
            client.ping()
        server.start()

        assert client.get("key") == b"kept"


def test_killed_redis_without_its_append_only_file_loses_writes_since_the_last_save():
    with run_temporary_redis({"appendonly": "no"}) as server, redis.from_url(server.url) as client:
        client.set("key", "saved")
        client.save()
        client.set("key", "lost")
        server.kill()
        server.start()

        assert client.get("key") == b"saved"


def test_redis_accepts_repeated_directives():
    users = ["default off", "ada on >secret ~* +@all"]
    with run_temporary_redis({"user": users}) as server:
        with redis.from_url(server.url, username="ada", password="secret") as client:
            assert client.ping()
        with redis.from_url(server.url) as client, pytest.raises(redis.AuthenticationError):
            client.ping()


def test_new_runner_detects_and_stops_running_server():
    with run_temporary_redis(native=True) as server:
        reattached = LocalRedis(ProcessRunner(server.directory), server.port)
        reattached.start()
        assert reattached.is_running()
        reattached.stop()

        assert not reattached.is_running()
        with redis.from_url(server.url) as client, pytest.raises(redis.ConnectionError):
            client.ping()


def test_error_names_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        port = other_program.getsockname()[1]
        with pytest.raises(ServerError, match=f"127.0.0.1:{port}, but another program"):
            LocalRedis(ProcessRunner(tmp_path), port).start()


def test_startup_error_includes_server_log():
    with pytest.raises(ServerError, match="no-such-setting"), run_temporary_redis({"no-such-setting": 1}):
        pass


def test_missing_program_error_gives_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ServerError, match="apt-get install redis-server"):
        REDIS_SERVER.ensure_installed()
