import pytest

from explorer import graphs
from processes import WorkerProcess

FLAGS = ["--predict-types", "account", "--directed-types", "pays"]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The graphs `small` and `large` are read-only. Tests may modify `mutable`, and one test fills `empty`."""
    names = [f"--graph={name}" for name in ("small", "mutable", "large", "empty")]
    with WorkerProcess(tmp_path_factory.mktemp("explorer"), *names, *FLAGS) as worker:
        worker.wait_until_ready()
        for name, events in (
            ("small", graphs.generate_small_graph()),
            ("mutable", graphs.generate_small_graph()),
            ("large", graphs.generate_large_graph()),
        ):
            graphs.post_events_and_wait(worker, name, events)
        yield worker
