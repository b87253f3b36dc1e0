"""The BLAS thread limit is process-wide, so the host program's limit must be restored."""

from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from rsm_stream import Classifier
from rsm_stream.models.rsm import fitting
from rsm_stream.numeric.parallel import limit_blas_threads
from streams import generate_planted_graph


def get_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def three_threads():
    with threadpool_limits(3, "blas"):
        if get_thread_counts() != {3}:
            pytest.skip("this BLAS has no pool of threads")
        yield


def test_a_fit_runs_on_one_thread(monkeypatch):
    thread_counts, fit = set(), fitting.fit_channels
    monkeypatch.setattr(
        fitting, "fit_channels", lambda *arguments: thread_counts.update(get_thread_counts()) or fit(*arguments)
    )
    Classifier().apply(generate_planted_graph(nodes=100)[0])
    assert (thread_counts, get_thread_counts()) == ({1}, {3})


def test_contexts_may_exit_in_any_order():
    first, second = ExitStack(), ExitStack()
    first.enter_context(limit_blas_threads())
    second.enter_context(limit_blas_threads())
    first.close()
    assert get_thread_counts() == {1}
    second.close()
    assert get_thread_counts() == {3}
