// Synchronises a graphology graph with the graph view, and assigns each node a position.

// The libraries keep nodes in plain objects, where an id such as "__proto__" would collide with a built-in property.
export const toNodeKey = (id) => `:${id}`;
export const toNodeId = (key) => key.slice(1);

const GOLDEN_ANGLE = 2.39996;
const getSpiralPoint = (radius, index) => ({
  x: radius * Math.cos(GOLDEN_ANGLE * index),
  y: radius * Math.sin(GOLDEN_ANGLE * index),
});

export class GraphLayout {
  graph = new graphology.MultiDirectedGraph();
  isConverged = true;
  #worker = new Worker(new URL("layout-worker.js", import.meta.url));
  #runId = 0;
  #keys = [];
  #edgeCountAtLayout = 0;

  constructor(onConverged) {
    this.#worker.onmessage = ({ data: { run, coordinates, done } }) => {
      if (run !== this.#runId) return;
      const byKey = new Map(this.#keys.map((key, index) => [key, coordinates[index]]));
      this.graph.updateEachNodeAttributes((key, old) => ({ ...old, x: byKey.get(key)[0], y: byKey.get(key)[1] }));
      this.isConverged = done;
      if (done) onConverged();
    };
  }

  update({ nodes, edges }) {
    const graph = this.graph;
    const removed = graph.filterNodes((key) => !nodes.has(toNodeId(key)));
    removed.forEach((key) => graph.dropNode(key));
    const added = [...nodes.keys()].map(toNodeKey).filter((key) => !graph.hasNode(key));
    const isNew = added.length > graph.order || removed.length > graph.order;
    const initialPositions = this.#computeInitialPositions(added, edges);
    added.forEach((key, index) =>
      graph.addNode(key, initialPositions.get(key) ?? getSpiralPoint(10 * Math.sqrt(graph.order + 0.5), index)),
    );

    const expectedEdges = new Map(edges.map((edge) => [JSON.stringify([edge.src, edge.dst, edge.name]), edge]));
    graph.filterEdges((key) => !expectedEdges.has(key)).forEach((key) => graph.dropEdge(key));
    for (const [key, edge] of expectedEdges) {
      if (!graph.hasEdge(key)) graph.addEdgeWithKey(key, toNodeKey(edge.src), toNodeKey(edge.dst), edge);
    }
    const edgeChangeFraction = Math.abs(graph.size - this.#edgeCountAtLayout) / (this.#edgeCountAtLayout + 1);
    if (isNew || edgeChangeFraction > 0.3 || (added.length && !this.isConverged)) this.#startLayout(1, 120);
    else if (added.length || edgeChangeFraction > 0.05) this.#startLayout(0.12, 40);
  }

  /** A new node starts next to a neighbour that already has a position. */
  #computeInitialPositions(added, edges) {
    const addedKeys = new Set(added);
    const initialPositions = new Map();
    for (const { src, dst } of edges) {
      for (const [key, other] of [
        [toNodeKey(src), toNodeKey(dst)],
        [toNodeKey(dst), toNodeKey(src)],
      ]) {
        if (!addedKeys.has(key) || addedKeys.has(other) || initialPositions.has(key)) continue;
        const [anchor, offset] = [this.graph.getNodeAttributes(other), getSpiralPoint(15, initialPositions.size)];
        initialPositions.set(key, { x: anchor.x + offset.x, y: anchor.y + offset.y });
      }
    }
    return initialPositions;
  }

  #startLayout(alpha, steps) {
    this.#keys = this.graph.nodes();
    this.#edgeCountAtLayout = this.graph.size;
    this.isConverged = false;
    const indices = new Map(this.#keys.map((key, index) => [key, index]));
    const nodes = this.graph.mapNodes((_key, { x, y }) => ({ x, y }));
    const links = this.graph.mapEdges((_key, _edge, src, dst) => ({
      source: indices.get(src),
      target: indices.get(dst),
    }));
    this.#worker.postMessage({ run: ++this.#runId, nodes, links, alpha, steps });
  }
}
