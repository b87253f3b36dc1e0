import pytest

from rsm_stream.engine.classifier import compile_kernels
from service.driver import Deployment


@pytest.fixture(scope="session", autouse=True)
def _compiled_kernels():
    """Fill the kernel cache once. Otherwise concurrent workers would each compile, within a test's timeout."""
    compile_kernels()


@pytest.fixture
def deployment(kafka, redis_server, tmp_path):
    with Deployment(kafka, redis_server, tmp_path) as deployment:
        yield deployment


@pytest.fixture
def graph(deployment):
    return deployment.create_graph()
