// The table of sites, and the section that ties it and the search to the flame graph.

/** `pick` hears of the index of the site that was chosen, or null when that is undone. */
function siteTable(ranking, shown, pick) {
  const scale = data.difference ? largest(ranking.sites.map((site) => Math.abs(site.bytes))) : ranking.total.bytes;
  const number = (...content) => html("td", { class: "number" }, ...content);
  const buttons = ranking.sites.map((site) => html(pick ? "button" : "b", { class: "site" }, site.function));
  const press = (chosen) => buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
  function toggle(index) {
    const chosen = buttons[index].getAttribute("aria-pressed") === "true" ? null : index;
    press(chosen);
    pick(chosen);
  }
  const rows = ranking.sites.map((site, index) => {
    const fill = !data.difference ? "live" : site.bytes < 0 ? "shrunk" : "grown";
    return html("tr", pick ? { class: "pick", onclick: () => toggle(index) } : {},
      number(change(site.bytes)),
      number(!data.difference && percent(site.bytes, scale),
        html("span", { class: "meter" }, html("i", { style: `width:${percent(Math.abs(site.bytes), scale)};background:var(--${fill})` }))),
      number(sign(site.blocks) + count(site.blocks)),
      html("td", { class: "code wide" }, buttons[index], ` ${site.place}`,
        site.through && ` (${site.through})`,
        html("span", { class: "faint" }, site.callers.map((caller) => ` ← ${caller}`))));
  });
  const heads = ["bytes", data.difference ? "" : "share", "blocks"].map((head) => html("th", { class: "number" }, head));
  const table = html("table", { class: "sites" }, html("tr", {}, heads, html("th", { class: "wide" }, "site ← callers")), rows.slice(0, shown));
  const more = html("button", {}, "More sites");
  more.onclick = () => {
    const opening = !rows.at(-1).isConnected;
    if (opening) table.append(...rows.slice(shown));
    else rows.slice(shown).forEach((row) => row.remove());
    more.textContent = opening ? "Fewer sites" : "More sites";
  };
  if (pick) press(null);
  return Object.assign(html("div", {}, rows.length && table, rows.length > shown && more), { release: () => press(null) });
}

function stacksSection(rankings) {
  const options = { inverted: false, runtime: false };
  let ranking, tree, table, site;
  const flame = flameGraph();
  const [status, sites] = [html("p", { class: "status", role: "status" }), html("div", {})];
  const search = html("input", { type: "search", placeholder: "Find a function", "aria-label": "Find a function" });

  function select() {
    const wanted = normalised(search.value);
    const marks = site !== null ? markSite(tree.stacks, site) : wanted ? markFunctions(tree.stacks, wanted) : null;
    flame.mark(marks);
    if (!marks) return (status.textContent = "");
    const held = holding(marks, tree.root);
    const small = tree.root.children.get(SMALLER.name);
    status.textContent = site !== null
      ? `This site of ${ranking.sites[site].function}: ${held}.`
      : (marks.any ? `Stacks with a match: ${held}.` : "No function here matches.")
        + (small ? ` The smaller stacks, ${bytes(weight(small))} in all, were searched only for the sites below.` : "");
  }
  function rebuild() {
    tree = callTree(ranking, options);
    flame.show(tree.root);
    select();
  }
  function pick(index) {
    [site, search.value] = [index, ""];
    flame.showAll();
    select();
  }
  search.oninput = () => {
    site = null;
    table.release();
    select();
  };
  const toggle = (option, text) =>
    html("label", {}, html("input", { type: "checkbox", onchange: (event) => ((options[option] = event.target.checked), rebuild()) }), ` ${text}`);
  const choice = tabs(rankings.map((each) => each.title), (index) => {
    [ranking, site] = [rankings[index], null];
    sites.replaceChildren((table = siteTable(ranking, 6, pick)));
    rebuild();
  });
  const tools = html("div", { class: "bar" },
    search, toggle("inverted", "Allocators first"), toggle("runtime", "Standard library frames"), flame.exits,
    data.difference && legend([["grown", "grew"], ["shrunk", "shrank"]]));
  return section("Call stacks", choice, tools, status, flame.parts, sites);
}
