// Runs a deterministic force-directed layout in a web worker.

importScripts(...["dispatch", "quadtree", "timer", "force"].map((name) => `vendor/d3-${name}.min.js`));

const REPORT_INTERVAL_MS = 150;
const SMOOTHING_ITERATION_COUNT = 60;
let timer;

/** Laplacian smoothing groups each community first; the force simulation alone leaves them overlapping. */
function smoothInitialPositions(nodes, links) {
  const side = 18 * Math.sqrt(nodes.length);
  for (const axis of ["x", "y"]) {
    let coordinates = nodes.map((node) => node[axis]);
    for (let iteration = 0; iteration < SMOOTHING_ITERATION_COUNT; iteration++) {
      const [sums, counts] = [coordinates.slice(), coordinates.map(() => 1)];
      for (const { source, target } of links) {
        sums[source] += coordinates[target];
        sums[target] += coordinates[source];
        counts[source]++;
        counts[target]++;
      }
      coordinates = sums.map((sum, node) => sum / counts[node]);
    }
    const order = [...coordinates.keys()].sort((a, b) => coordinates[a] - coordinates[b]);
    order.forEach((node, rank) => (nodes[node][axis] = side * ((rank + 0.5) / nodes.length - 0.5)));
  }
}

onmessage = ({ data: { run, nodes, links, alpha, steps } }) => {
  clearTimeout(timer);
  if (alpha === 1) smoothInitialPositions(nodes, links);
  const simulation = d3
    .forceSimulation(nodes)
    .stop()
    .alpha(alpha)
    .alphaDecay(1 - (0.02 / alpha) ** (1 / steps))
    .velocityDecay(0.3)
    .force("link", d3.forceLink(links).distance(20))
    .force("charge", d3.forceManyBody().strength(-36).theta(1.3))
    .force("x", d3.forceX().strength(0.06))
    .force("y", d3.forceY().strength(0.09));

  const runTicks = () => {
    for (const deadline = performance.now() + REPORT_INTERVAL_MS; steps > 0 && performance.now() < deadline; steps--)
      simulation.tick();
    postMessage({ run, coordinates: nodes.map(({ x, y }) => [x, y]), done: steps === 0 });
    if (steps > 0) timer = setTimeout(runTicks);
  };
  runTicks();
};
