"""The plain model in the service."""

from polling import wait_until
from rsm_stream.models.plain.model import PlainModel
from rsm_stream.models.registry import deserialise_model
from service.streams import generate_events


def test_plain_model_survives_crash_and_is_refitted_when_settings_change(deployment):
    graph, events = deployment.create_graph(), generate_events(900)

    def read_stored_model():
        return deserialise_model(graph.read_table("model")[b"current"])[0]

    def start_worker(*flags):
        return deployment.start_worker(graph, flags=["--session-timeout-s", "6", *flags]).wait_until_ready()

    worker = start_worker("--model", "rsm-plain", "--graphlets")
    graph.send_events(events[:600])
    graph.assert_verified()
    assert isinstance(read_stored_model(), PlainModel)

    graph.send_events(events[600:])
    worker.kill()
    worker = start_worker("--model", "rsm-plain", "--graphlets")
    graph.assert_verified()
    worker.stop()

    worker = start_worker("--model", "rsm-plain", "--alpha", "0.3")
    wait_until(lambda: read_stored_model().settings.alpha == 0.3, "a refit with the new alpha")
    graph.assert_verified()
    worker.stop()

    start_worker()
    wait_until(lambda: not isinstance(read_stored_model(), PlainModel), "a refit with the default model")
    graph.assert_verified()
