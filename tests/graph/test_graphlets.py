"""Structural features against networkx and brute force."""

from collections import Counter
from itertools import combinations
from math import comb

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp

from rsm_stream.graph import structure
from rsm_stream.graph.structure import structural_features

# A graphlet is known by its sorted degrees, and a position in it by its own degree.
ORBITS = {
    (1, 1, 2): {1: "wedge_end", 2: "wedge_centre"},
    (2, 2, 2): {2: "triangles"},
    (1, 1, 2, 2): {1: "path_end", 2: "path_inner"},
    (1, 1, 1, 3): {1: "star_leaf", 3: "star_centre"},
    (2, 2, 2, 2): {2: "cycle"},
    (1, 2, 2, 3): {1: "tailed_triangle_tip", 2: "tailed_triangle_base", 3: "tailed_triangle_joint"},
    (2, 2, 3, 3): {2: "diamond_side", 3: "diamond_spine"},
    (3, 3, 3, 3): {3: "clique"},
}


def count_graphlets(graph):
    names, table = structural_features(nx.to_scipy_sparse_array(graph))
    return {node: Counter(dict(zip(names, row, strict=True))) for node, row in zip(graph, table.tolist(), strict=True)}


def count_by_brute_force(graph):
    counts = {node: Counter(degree=graph.degree[node], core=core) for node, core in nx.core_number(graph).items()}
    for nodes in (*combinations(graph, 3), *combinations(graph, 4)):
        degrees = {node: sum(graph.has_edge(node, other) for other in nodes) for node in nodes}
        if orbits := ORBITS.get(tuple(sorted(degrees.values()))):
            for node, degree in degrees.items():
                counts[node][orbits[degree]] += 1
    return counts


@pytest.mark.parametrize("density", [0, 0.1, 0.25, 0.5, 0.8, 1])
@pytest.mark.parametrize("seed", range(3))
def test_counts_equal_brute_force(density, seed):
    graph = nx.gnp_random_graph(15, density, seed)
    assert count_graphlets(graph) == count_by_brute_force(graph)


def test_triangles_and_cores_equal_networkx_on_a_larger_graph():
    graph = nx.powerlaw_cluster_graph(2000, 5, 0.5, seed=0)
    graph.remove_edges_from(list(graph.edges)[::3])
    counts = count_graphlets(graph)
    assert {node: row["triangles"] for node, row in counts.items()} == nx.triangles(graph)
    assert {node: row["core"] for node, row in counts.items()} == nx.core_number(graph)


def test_a_clique_wider_than_a_machine_word():
    expected = Counter(degree=149, core=149, triangles=comb(149, 2), clique=comb(149, 3))
    assert all(row == expected for row in count_graphlets(nx.complete_graph(150)).values())


def test_two_hubs_are_counted_without_visiting_their_graphlets():
    leaves = 200_000
    half = sp.coo_array((np.ones(2 * leaves), (np.arange(2 * leaves) % 2, 2 + np.arange(2 * leaves) // 2)))
    half.resize((leaves + 2, leaves + 2))
    names, table = structural_features(sp.csr_array(half + half.T))
    hub = dict(zip(names, table[0], strict=True))
    assert (hub["cycle"], hub["star_centre"]) == (comb(leaves, 2), comb(leaves, 3))


def test_a_core_past_the_bound_is_undercounted_but_keeps_its_degrees(monkeypatch):
    monkeypatch.setattr(structure, "MAX_HIGHER_DEGREE_NEIGHBOURS", 4)
    for row in count_graphlets(nx.complete_graph(12)).values():
        assert (row["degree"], row["core"]) == (11, 11)
        assert 0 < row["clique"] < comb(11, 3)


def test_weights_and_self_loops_are_ignored():
    graph = nx.karate_club_graph()
    bare = nx.Graph(graph.edges)
    graph.add_edge(0, 0)
    graph.add_edge(0, 33, weight=0)
    assert count_graphlets(graph) == count_graphlets(bare)


def test_an_empty_graph_has_no_rows():
    names, table = structural_features(sp.csr_array((0, 0)))
    assert table.shape == (0, len(names))
