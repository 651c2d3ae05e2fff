// The flame graph, for a pointer and for a keyboard.

const ROW = 19;
/** A zoomed graph shows the root and this many of the nearest callers, so that it starts on screen. */
const CALLERS_SHOWN = 2;

/** One hue for each module, so that libraries stand apart, and a shade for each function. Purple is for marks. */
const hues = new Map();
function frameColour(frame) {
  const shade = [...frame.short].reduce((hash, letter) => (hash * 31 + letter.codePointAt(0)) % 9973, 7);
  if (frame.runtime || frame.module === undefined) return `hsl(215 10% ${78 + (shade % 7)}%)`;
  if (!hues.has(frame.module)) hues.set(frame.module, (26 + hues.size * 155) % 250);
  return `hsl(${hues.get(frame.module) + (shade % 17) - 8} 78% ${70 + (shade % 11)}%)`;
}

/** The boxes wide enough to see when `focus` fills the width, below its callers. */
function layOut(focus, width) {
  const boxes = [];
  for (let node = focus.parent; node; node = node.parent) boxes.unshift({ node, x: 0, width, above: true });
  const skipped = boxes.length - 1 - CALLERS_SHOWN;
  if (skipped > 1) boxes.splice(1, skipped, { ...boxes[skipped], label: `… ${skipped} more frames` });
  boxes.forEach((box, depth) => (box.depth = depth));
  const span = (node) => (weight(node) / weight(focus)) * width;
  (function place(node, x, depth) {
    if (span(node) < 1) return;
    boxes.push({ node, x, width: span(node), depth });
    for (const child of childrenOf(node)) {
      place(child, x, depth + 1);
      x += span(child);
    }
  })(focus, 0, boxes.length);
  return boxes;
}

/** What a node or a selection holds, or in a difference how it changed. */
function holding(tally, root) {
  if (!data.difference) return `${bytes(tally.grown)} (${percent(tally.grown, root.grown)})`;
  const both = tally.grown && tally.shrunk;
  return change(net(tally)) + (both ? ` (${bytes(tally.grown)} more, ${bytes(tally.shrunk)} less)` : "");
}

const describeNode = (node, root) => [
  node.frame.name.slice(0, 600),
  `${holding(node, root)} in ${counted(node.blocks, "block")}`,
  ...[...node.places].slice(0, 4),
  node.frame.module,
].filter(Boolean);

function paintBoxes(pen, boxes, marks) {
  const [grown, shrunk, marked] = ["grown", "shrunk", "marked"].map(colour);
  pen.font = `11px ${colour("mono")}`;
  const letter = pen.measureText("m").width;
  for (const { node, x, width, depth, above, label } of boxes) {
    const fill = (style, from, to, height = ROW - 1) => {
      const [left, right] = [from, to].map((part) => (part / weight(node)) * Math.max(width - 1, 0.6));
      pen.fillStyle = style;
      pen.fillRect(x + left, (depth + 1) * ROW - 1 - height, right - left, height);
    };
    const share = label ? 0 : marks?.byNode.get(node);
    pen.globalAlpha = above || (marks && !share) ? 0.55 : 1;
    fill(data.difference ? grown : frameColour(node.frame), 0, node.grown);
    fill(shrunk, node.grown, weight(node));
    pen.globalAlpha = 1;
    // In a difference the colour of the box has a meaning, so the mark only underlines it.
    if (share) fill(marked, 0, share, data.difference ? 4 : ROW - 1);
    const room = Math.floor((width - 8) / letter);
    if (room < 3) continue;
    const name = label ?? node.frame.short;
    const texts = [label ?? `${name}  ${change(net(node))}`, name, `${name.slice(0, room - 1)}…`];
    pen.fillStyle = "#14171c";
    pen.fillText(texts.find((text) => text.length <= room), x + 4, depth * ROW + 13);
  }
}

/** The node that an arrow key leads to. */
function neighbour(node, key) {
  const siblings = node.parent ? childrenOf(node.parent) : [];
  const beside = (step) => siblings[siblings.indexOf(node) + step];
  return { ArrowUp: node.parent, ArrowDown: childrenOf(node)[0], ArrowLeft: beside(-1), ArrowRight: beside(1) }[key] ?? node;
}

/** `focus` fills the width, and `cursor` is where the keyboard is. */
function flameGraph() {
  let root, focus, cursor, marks;
  const readout = html("p", { class: "readout code", "aria-live": "polite" });
  const graph = fitted(draw, {
    class: "flame", tabindex: 0, role: "application", "aria-label": "Flame graph", "aria-describedby": "flame-help", onkeydown,
  });
  const zoomOut = () => move(focus.parent ?? root);
  const exits = [html("button", { onclick: zoomOut }, "Zoom out"), html("button", { onclick: () => move(root) }, "Show all")];
  const help = html("p", { class: "faint", id: "flame-help" },
    "Click a frame to zoom in. With the keyboard, the arrows move, Enter zooms in, Backspace zooms out and Escape shows all.");

  function draw(width) {
    if (!weight(root)) return note(data.difference ? "Nothing changed." : "No blocks.");
    const boxes = layOut(focus, width);
    const [picture, pen] = canvas(width, (largest(boxes.map((box) => box.depth)) + 1) * ROW, "Call stacks, callers on top");
    paintBoxes(pen, boxes, marks);
    const at = (x, y) =>
      boxes.find((box) => box.depth === Math.floor(y / ROW) && x >= box.x && x < box.x + box.width)?.node;
    picture.className = "pick";
    picture.onclick = (event) => move(at(event.offsetX, event.offsetY) ?? focus);
    const box = boxes.find((each) => each.node === cursor);
    const ring = box ? html("i", { class: "ring", style: `left:${box.x}px;top:${box.depth * ROW}px;width:${box.width}px;height:${ROW}px` }) : [];
    return [withTip(picture, (x, y) => at(x, y) && describeNode(at(x, y), root)), ring].flat();
  }

  function move(newFocus, newCursor = newFocus) {
    const zoomed = newFocus !== focus;
    [focus, cursor] = [newFocus, newCursor];
    readout.textContent = weight(root) ? describeNode(cursor, root).join(" · ") : "";
    // A disabled button would drop the keyboard's focus.
    for (const exit of exits) exit.setAttribute("aria-disabled", focus === root);
    graph.redraw();
    if (zoomed) graph.scrollTop = 0;
  }

  function onkeydown(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key.startsWith("Arrow")) {
      const next = neighbour(cursor, event.key);
      move(isWithin(next, focus) ? focus : next, next);
    } else if (event.key === "Enter" || event.key === " ") move(cursor);
    else if (event.key === "Backspace") zoomOut();
    else if (event.key === "Escape") move(root);
    else return;
    event.preventDefault();
    graph.querySelector(".ring")?.scrollIntoView({ block: "nearest" });
  }

  return {
    exits,
    parts: [graph, readout, help],
    show(tree) {
      [root, marks] = [tree, null];
      move(root);
    },
    mark(chosen) {
      marks = chosen;
      graph.redraw();
    },
    showAll: () => move(root),
  };
}
