"""Start or stop Kafka and Redis on their default ports. They run detached, with their data in .services/."""

import argparse
import sys
from pathlib import Path

from local_servers.errors import ServerError
from local_servers.kafka import LocalKafka
from local_servers.redis import LocalRedis
from local_servers.runners import ContainerRunner, ProcessRunner, Runner, should_use_docker
from local_servers.server import Server

_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / ".services"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m local_servers", description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    action = _start_server if parser.parse_args().action == "start" else _stop_server
    try:
        action(LocalRedis(_select_runner(_DATA_DIRECTORY / "redis"), port=6379))
        action(LocalKafka(_select_runner(_DATA_DIRECTORY / "kafka"), port=9092, controller_port=9093))
    except ServerError as error:
        sys.exit(str(error))


def _select_runner(directory: Path) -> Runner:
    process = ProcessRunner(directory, detached=True)
    # A native server that was started while Docker was unavailable must still be detected and stopped.
    return process if process.is_running() or not should_use_docker() else ContainerRunner(directory)


def _start_server(server: Server) -> None:
    server.start()
    print(f"{server.name} is running on {server.address} (log: {server.log_file}).")


def _stop_server(server: Server) -> None:
    was_running = server.is_running()
    server.stop()
    print(f"{server.name} has stopped." if was_running else f"{server.name} was not running.")


if __name__ == "__main__":
    main()
