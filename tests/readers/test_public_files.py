"""Public graphs, read unmodified from the files that their sources publish."""

import pytest

from public_graphs import get_data_path, requires_public_graphs
from rsm_stream.errors import RsmError
from rsm_stream.graph.state import GraphState
from rsm_stream.readers.graph_files import open_graph_files
from rsm_stream.readers.loading import load_graph_files
from rsm_stream.readers.options import ReadOptions
from rsm_stream.settings import GraphSettings

pytestmark = requires_public_graphs

TWITCH = {"id_column": "new_id", "label_column": "mature"}
GRAPHS = [
    ("cora_linqs", "cora.cites", ["cora.content.gz"], None, {}, (2708, 5278, 7, 1432)),
    ("musae_twitch_ptbr", "PTBR_edges.csv", ["PTBR_target.csv", "PTBR.json"], None, TWITCH, (1912, 31299, 2, 1453)),
    ("musae_twitch_ptbr", "PTBR_edges.csv", ["PTBR.json"], "PTBR_target.csv", TWITCH, (1912, 31299, 2, 1449)),
    ("networkrepository_DD68", "DD68.edges", [], "DD68.node_labels", {}, (775, 2093, 20, 0)),
    ("polbooks_gml", "polbooks.gml", [], None, {}, (105, 441, 3, 0)),
    ("polbooks_gml", "polbooks.gml", [], None, {"label_column": "value"}, (105, 441, 3, 0)),
    ("snap_email_eu_core", "email-Eu-core.txt", [], "email-Eu-core-department-labels.txt", {}, (1005, 16064, 42, 0)),
]


def load_graph(directory, file, nodes, labels, options):
    directory, state = get_data_path(f"files/{directory}"), GraphState(GraphSettings())
    with open_graph_files(
        directory / file, [directory / n for n in nodes], labels and directory / labels, ReadOptions(**options)
    ) as files:
        load_graph_files(files, state, state)
    return state


@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph[0])
def test_the_graph_has_its_published_size(graph):
    state = load_graph(*graph[:-1])
    columns = len(state.features.create_snapshot().columns)
    assert (len(state.nodes), state.adjacency.edge_count, len(state.class_sizes), columns) == graph[-1]
    assert len(state.labels) == len(state.nodes)


def test_wrong_column_error_suggests_the_correct_column():
    with pytest.raises(RsmError, match="--id-column 'new_id'"):
        load_graph("musae_twitch_ptbr", "PTBR_edges.csv", ["PTBR_target.csv"], None, {})
    with pytest.raises(RsmError, match="--label-column 'value'"):
        load_graph("polbooks_gml", "polbooks.gml", [], None, {"label_column": "label"})
