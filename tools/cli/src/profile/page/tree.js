// A ranking's stacks merged by function, and which of them a search or a chosen site picks out.

const SMALLER = { name: "stacks too small to draw whole", short: "smaller stacks", runtime: true };

/** Only a difference has anything that shrank. Both kinds take room in the graph. */
const weight = (tally) => tally.grown + tally.shrunk;
const net = (tally) => tally.grown - tally.shrunk;
const addTo = (tally, size) => (tally[size > 0 ? "grown" : "shrunk"] += Math.abs(size));

/** Each of `stacks` has, for every frame, the node that draws it or else draws its caller. */
function callTree(ranking, { inverted, runtime }) {
  const sprout = (parent, frame) =>
    ({ parent, frame, grown: 0, shrunk: 0, blocks: 0, children: new Map(), places: new Set() });
  const root = sprout(null, { name: "all", short: "all" });
  function add(frames, size, blocks) {
    let node = root;
    const path = frames.map((frame) => {
      if (!node.children.has(frame.name)) node.children.set(frame.name, sprout(node, frame));
      node = node.children.get(frame.name);
      if (frame.place) node.places.add(frame.place);
      return node;
    });
    for (; node; node = node.parent) {
      addTo(node, size);
      node.blocks += blocks;
    }
    return path;
  }
  const place = (above) => ([stack, size, blocks, site]) => {
    const frames = data.stacks[stack].map((frame) => data.frames[frame]);
    const showsAll = runtime || frames.every((frame) => frame.runtime);
    const isShown = (frame) => showsAll || !frame.runtime;
    const shown = frames.filter(isShown);
    const path = add(above.concat(inverted ? shown.reverse() : shown), size, blocks).slice(above.length);
    if (inverted) path.reverse();
    let seen = 0;
    const nodes = frames.map((frame) => path[Math.max(0, (seen += isShown(frame)) - 1)]);
    return { frames, nodes, size, site };
  };
  const stacks = ranking.stacks.map(place([])).concat(ranking.cut.map(place([SMALLER])));
  for (const rest of ranking.rest) if (rest.bytes) add([SMALLER], rest.bytes, rest.blocks);
  return { root, stacks };
}

const childrenOf = (node) => [...node.children.values()].filter(weight).sort((a, b) => weight(b) - weight(a));
const isWithin = (node, ancestor) => node === ancestor || (node.parent !== null && isWithin(node.parent, ancestor));

/** Adds up the stacks for which `choose` gives a list of nodes, in all and for each such node. */
function mark(stacks, choose) {
  const marks = { grown: 0, shrunk: 0, any: false, byNode: new Map() };
  for (const stack of stacks) {
    const nodes = choose(stack);
    if (!nodes) continue;
    marks.any = true;
    addTo(marks, stack.size);
    for (const node of new Set(nodes)) marks.byNode.set(node, (marks.byNode.get(node) ?? 0) + Math.abs(stack.size));
  }
  return marks;
}

const normalised = (text) => text.trim().replace(/\s+/g, " ").toLowerCase();

function markFunctions(stacks, wanted) {
  const matches = (frame) => [frame.name, frame.short].some((name) => normalised(name).includes(wanted));
  const matching = new Set(data.frames.filter(matches));
  return mark(stacks, ({ frames, nodes }) => {
    const found = nodes.filter((_, index) => matching.has(frames[index]));
    return found.length ? found : null;
  });
}

const markSite = (stacks, chosen) =>
  mark(stacks, ({ frames, nodes, site }) =>
    site === chosen ? [nodes.at(frames.findLastIndex((frame) => !frame.runtime))] : null);
