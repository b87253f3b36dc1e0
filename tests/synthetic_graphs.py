"""Generated graphs in which a single signal determines the class. Each returns edge events and the true classes."""

import random

from streams import make_edge, make_label


def _sample_pairs(rng, classes, count, accept):
    while count:
        src, dst = rng.sample(range(len(classes)), 2)
        if accept(classes[src], classes[dst]):
            count -= 1
            yield src, dst


def _name_classes(classes):
    return {str(node): f"c{name}" for node, name in enumerate(classes)}


def generate_sender_receiver_graph(node_count=1000, seed=0):
    """Pairs are uniformly random, but edges between the two classes mostly have one direction."""
    rng, classes = random.Random(seed), [node % 2 for node in range(node_count)]
    pairs = _sample_pairs(rng, classes, 6 * node_count, lambda *_: True)
    oriented = [pair[::-1] if classes[pair[0]] > classes[pair[1]] and rng.random() < 0.9 else pair for pair in pairs]
    return [make_edge(*pair, type="pays") for pair in oriented], _name_classes(classes)


def generate_class_cycle_graph(node_count=1000, seed=0):
    """Each of three classes pays the next. Without directions, every pair of classes is linked as often."""
    rng, classes = random.Random(seed), [node % 3 for node in range(node_count)]
    pairs = _sample_pairs(rng, classes, 6 * node_count, lambda src, dst: rng.random() < [0.5, 1, 0][(dst - src) % 3])
    return [make_edge(*pair, type="pays") for pair in pairs], _name_classes(classes)


def generate_signed_graph(node_count=1000, seed=0):
    """Pairs are uniformly random, and the edge type indicates whether the two classes are equal."""
    rng, classes = random.Random(seed), [node % 2 for node in range(node_count)]
    return [
        make_edge(src, dst, type="friend" if (classes[src] == classes[dst]) == (rng.random() < 0.9) else "rival")
        for src, dst in _sample_pairs(rng, classes, 5 * node_count, lambda *_: True)
    ], _name_classes(classes)


def generate_type_preference_graph(node_count=1000, seed=0):
    """Pairs are drawn at random, and each class has a type that it prefers."""
    rng, classes = random.Random(seed), [node % 2 for node in range(node_count)]
    pairs = _sample_pairs(rng, classes, 6 * node_count, lambda *_: True)
    return [make_edge(*pair, type=["calls", "texts"][classes[rng.choice(pair)]]) for pair in pairs], _name_classes(
        classes
    )


def generate_weighted_graph(weigh, homophily, node_count=1000, seed=0):
    """`weigh(rng, is_same_class)` returns each edge's weight."""
    rng, classes = random.Random(seed), [node % 2 for node in range(node_count)]
    pairs = _sample_pairs(
        rng, classes, 5 * node_count, lambda a, b: rng.random() < (homophily if a == b else 1 - homophily)
    )
    return [make_edge(a, b, weight=weigh(rng, classes[a] == classes[b])) for a, b in pairs], _name_classes(classes)


def generate_fraud_ring_graph(node_count=8000, size=10, count=2, seed=0):
    """A random graph, plus `count` dense rings of `size` fraud nodes."""
    rng = random.Random(seed)
    events = [make_edge(*rng.sample(range(node_count), 2)) for _ in range(4 * node_count)]
    for first in range(0, size * count, size):
        events += [make_edge(*rng.sample(range(first, first + size), 2)) for _ in range(3 * size)]
    return events, {str(node): "fraud" if node < size * count else "ok" for node in range(node_count)}


def add_label_sample(events, truth, labelled_fraction=0.1, only_class=None, seed=0):
    """Return `events` with a fraction of each class's labels, and the true classes of the other nodes."""
    rng, known = random.Random(seed), set()
    for name in [only_class] if only_class else sorted(set(truth.values())):
        members = [node for node in truth if truth[node] == name]
        known.update(rng.sample(members, max(round(labelled_fraction * len(members)), 1)))
    hidden = {node: name for node, name in truth.items() if node not in known}
    return [*events, *(make_label(node, truth[node]) for node in sorted(known))], hidden
