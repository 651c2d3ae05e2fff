// The map of the heap: a square for every page or so, grouped by arena, and one span up close.

const ARENAS_SHOWN = 12;
/** The squares are sized so that the whole map is about this high. */
const MAP_HEIGHT = 380;

function describeSpan(span) {
  const kind = { run: `Run of ${bytes(span.slot)} slots`, chunks: "Chunks", mapped: "Large block", pool: "Free pages" };
  return [
    `${kind[span.kind]} at ${hex(span.address)}${span.arena === null ? "" : `, arena ${span.arena}`}`,
    `${bytes(span.len)} long, ${bytes(span.used)} used (${percent(span.used, span.len)}), ${bytes(span.resident)} resident`,
  ];
}

/** Titled lists of spans. Each span learns where its cells are. */
function groupSpans(map, byArena) {
  let first = 0;
  const groups = new Map();
  for (const span of map.spans) {
    Object.assign(span, { first, cells: Math.ceil(span.len / map.cell) });
    first += span.cells;
    const shared = { mapped: "Large blocks", pool: "Shared pool" }[span.kind];
    const title = byArena ? (shared ?? `Arena ${span.arena}`) : "The whole heap";
    if (!groups.has(title)) groups.set(title, { title, spans: [], shared });
    groups.get(title).spans.push(span);
  }
  const held = (group) => sum(group.spans.map((span) => span.resident));
  const all = [...groups.values()].sort((a, b) => held(b) - held(a));
  const arenas = all.filter((group) => !group.shared);
  if (arenas.length > ARENAS_SHOWN) {
    const rest = arenas.splice(ARENAS_SHOWN - 1);
    arenas.push({ title: `${count(rest.length)} more arenas`, spans: rest.flatMap((group) => group.spans) });
  }
  return arenas.concat(all.filter((group) => group.shared));
}

/** Fills a stretch of alike squares from the bottom with what is used, over what is free. */
function cellPainter(map, side) {
  const palette = Object.fromEntries(["run", "chunks", "mapped", "pinned", "returnable", "purged"].map((name) => [name, colour(name)]));
  const size = side > 3 ? side - 1 : side;
  return (pen, x, y, span, cell, squares) => {
    const [used, inMemory] = [map.used[cell] / 255, map.resident[cell] / 255];
    const layer = (name, share, opacity = 1) => {
      const height = side > 3 ? size * share : size;
      pen.fillStyle = palette[name];
      pen.globalAlpha = opacity * (side > 3 ? 1 : share);
      if (share > 0) pen.fillRect(x, y + size - height, size * squares, height);
    };
    if (inMemory < 1) layer("purged", 1);
    if (used > inMemory) layer(span.kind, used, 0.3);
    if (used < inMemory) layer(used ? "pinned" : "returnable", inMemory);
    layer(span.kind, Math.min(used, inMemory));
  };
}

function drawGroup(map, { title, spans }, width, side, pick) {
  const columns = Math.floor(width / side);
  const places = spans.flatMap((span) => Array(span.cells).fill(span));
  const [node, pen] = canvas(width, Math.ceil(places.length / columns) * side, `Map of ${title}`);
  const paint = cellPainter(map, side);
  let place = 0;
  for (const span of spans) {
    const end = span.first + span.cells;
    const alike = (a, b) => map.used[a] === map.used[b] && map.resident[a] === map.resident[b];
    for (let cell = span.first, squares; cell < end; cell += squares, place += squares) {
      // Small squares have no gaps between them, so a stretch can be one rectangle.
      const most = side > 3 ? 1 : Math.min(end - cell, columns - (place % columns));
      for (squares = 1; squares < most && alike(cell, cell + squares); ) squares++;
      paint(pen, (place % columns) * side, Math.floor(place / columns) * side, span, cell, squares);
    }
  }
  const at = (x, y) => x < columns * side && places[Math.floor(y / side) * columns + Math.floor(x / side)];
  node.className = "pick";
  node.onclick = (event) => pick(at(event.offsetX, event.offsetY));
  const total = (key) => bytes(sum(spans.map((span) => span[key])));
  const figures = ` ${total("used")} used, ${total("resident")} resident, of ${total("len")}`;
  return [html("h3", {}, title, html("span", {}, figures)), withTip(node, (x, y) => at(x, y) && describeSpan(at(x, y)))];
}

const blocksIn = (map, span) => map.blocks?.filter(([address]) => address + 16 > span.address && address + 16 < span.address + span.len) ?? [];

/** A span's blocks one by one, a row for each stretch of addresses, as far as the last one. */
function drawBlocks(span, blocks, width) {
  const reach = Math.min(span.len, blocks.at(-1)[0] + blocks.at(-1)[1] - span.address);
  const row = 2 ** Math.max(12, Math.ceil(Math.log2(reach / 16)));
  const [node, pen] = canvas(width, Math.ceil(reach / row) * 16, "Blocks of the chosen span");
  function paint(from, to) {
    for (let line = Math.floor(from / row); line * row < to; line++) {
      const [left, right] = [Math.max(from - line * row, 0), Math.min(to - line * row, row)];
      pen.fillRect((left / row) * width, line * 16, Math.max(((right - left) / row) * width - 1, 0.5), 14);
    }
  }
  pen.fillStyle = colour("purged");
  paint(0, Math.ceil(reach / row) * row);
  pen.fillStyle = colour(span.kind);
  for (const [address, room] of blocks) paint(address - span.address, address + room - span.address);
  return withTip(node, (x, y) => {
    const address = span.address + Math.floor((Math.floor(y / 16) + x / width) * row);
    const block = blocks.find(([start, room]) => address >= start && address < start + room);
    return block ? [`Block at ${hex(block[0] + 8)}`, `${bytes(block[1])} with its header`] : [`Free at ${hex(address)}`];
  });
}

function drawSpan(map, span, width) {
  const [title, figures] = describeSpan(span);
  const blocks = blocksIn(map, span);
  const side = Math.max(2, Math.min(28, Math.floor(Math.sqrt((width * 120) / span.cells))));
  const picture = blocks.length ? drawBlocks(span, blocks, width) : drawGroup(map, { title, spans: [span] }, width, side, () => {})[1];
  return [html("h3", {}, `Up close: ${title}`, html("span", {}, ` ${figures}`)), picture];
}

function mapSection(surveys, whose) {
  let [map, byArena, chosen] = [null, true, null];
  const scale = note("");
  const closeUp = fitted((width) => (chosen ? drawSpan(map, chosen, width) : []), { "aria-live": "polite" });
  function pick(span) {
    chosen = span || chosen;
    closeUp.redraw();
  }
  const overview = fitted((width) => {
    const side = Math.max(1, Math.min(14, Math.round(Math.sqrt((width * MAP_HEIGHT) / map.used.length))));
    return groupSpans(map, byArena).flatMap((group) => drawGroup(map, group, width, side, pick));
  }, { tabindex: 0, role: "application", "aria-label": "Map of the heap" });
  overview.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step && !event.altKey) pick(map.spans[map.spans.indexOf(chosen) + step]);
  };
  const when = tabs(surveys.map((survey) => survey.occasion), (index) => {
    map = surveys[index].map;
    groupSpans(map, byArena);
    scale.textContent = `A square is ${bytes(map.cell)}. A pale one is allocated but untouched. Click one to see its run or extent up close, or step through them with ← and →.`;
    const crowds = map.blocks ? map.spans.map((span) => blocksIn(map, span).length) : [];
    chosen = null;
    pick(map.spans[crowds.indexOf(largest(crowds))]);
    overview.redraw();
  }, data.difference ? surveys.length - 1 : 0);
  const order = tabs(["By arena", "By address"], (index) => ((byArena = index === 0), overview.redraw()));
  const key = legend([
    ["run", "small blocks, in runs"], ["chunks", "medium blocks, in chunks"], ["mapped", "large blocks"],
    ["pinned", "free but pinned"], ["returnable", "free and returnable"], ["purged", "purged or never touched"],
  ]);
  return section("Map of the heap", [whose, when, order], key, overview, closeUp, scale);
}
