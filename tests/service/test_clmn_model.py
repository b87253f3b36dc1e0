"""The copula model in the service."""

from rsm_stream.models.clmn.model import CopulaModel
from rsm_stream.models.registry import deserialise_model
from service.streams import generate_events


def test_clmn_model_survives_crash(deployment):
    graph, events = deployment.create_graph(), generate_events(900)
    flags = ["--session-timeout-s", "6", "--model", "clmn"]
    worker = deployment.start_worker(graph, flags=flags).wait_until_ready()
    graph.send_events(events[:600])
    graph.assert_verified()
    assert isinstance(deserialise_model(graph.read_table("model")[b"current"])[0], CopulaModel)

    graph.send_events(events[600:])
    worker.kill()
    deployment.start_worker(graph, flags=flags).wait_until_ready()
    graph.assert_verified()
