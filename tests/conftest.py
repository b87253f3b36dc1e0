import uuid

import pytest
from hypothesis import settings

from local_servers import run_temporary_kafka, run_temporary_redis

pytest.register_assert_rewrite("processes", "service.broker", "service.driver", "service.faults")

# The same examples on every run, and no deadline, since the first example includes compilation.
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def kafka():
    """A broker shared by all tests. A test that stops its broker uses `run_temporary_kafka`."""
    with run_temporary_kafka() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    """A Redis shared by all tests. A test that stops its Redis uses `run_temporary_redis`."""
    with run_temporary_redis() as server:
        yield server


@pytest.fixture
def graph_name():
    """A unique graph name, which isolates tests on the shared servers."""
    return f"graph-{uuid.uuid4().hex[:12]}"
