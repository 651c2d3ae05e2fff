// Putting the page together for one process, or for all of them.

function tiles(view) {
  const tile = (title, figure, detail) =>
    html("div", { class: "tile" }, html("span", { class: "faint" }, title), html("b", {}, figure), html("span", { class: "faint" }, detail));
  const when = (measure) => {
    if (measure !== "peak") return "";
    return view.processes ? ", each process at its own" : view.peak ? `, ${peakTime(view.peak)} in` : "";
  };
  const most = largest([...view.timeline.map((moment) => moment.resident), ...view.surveys.map(resident)]);
  return html("div", { class: "tiles" },
    view.rankings.map(({ title, measure, total }) =>
      tile(title, change(total.bytes), sign(total.blocks) + counted(total.blocks, "block") + when(measure))),
    view.timeline.length && tile("Most resident", bytes(most), `over ${duration(view.timeline.at(-1).microseconds)}`));
}

const label = (view) => `${view.pid ?? ""} ${view.name.replace(/^(.{49}).{2,}/u, "$1…")}`.trim();

// It outlasts every view, so that it keeps the keyboard's focus.
const selector = html("select", { "aria-label": "Process", onchange: () => show(data.views[selector.selectedIndex]) },
  data.views.map((view) => html("option", {}, `${label(view)} (${change(view.rankings[0].total.bytes)})`)));

function processesSection(all) {
  const open = (view) => {
    show(view);
    selector.focus();
  };
  const rows = data.views.slice(1).map((view) =>
    html("tr", { class: "pick", onclick: () => open(view) },
      view.rankings.map(({ total }) => html("td", { class: "number" }, change(total.bytes))),
      html("td", { class: "code wide" }, html("button", { class: "site" }, label(view)), html("span", { class: "faint" }, ` ${view.state}`))));
  const heads = all.rankings.map(({ title }) => html("th", { class: "number" }, title.toLowerCase()));
  return section("Largest processes", null, html("table", {}, html("tr", {}, heads, html("th", { class: "wide" }, "process")), rows));
}

function heading(view) {
  const facts = [
    data.difference ? "Changes in the heap" : "Heap profile",
    view.pid && `process ${view.pid}, ${view.state}`,
    view.estimated ? "sampled" : "exact",
    `started ${new Date(view.started).toLocaleString()}`,
  ];
  document.title = `${view.name} · kerf heap profile`;
  document.getElementById("facts").textContent = facts.filter(Boolean).map((fact) => ` · ${fact}`).join("");
  document.querySelector("h1").textContent = view.name;
  document.getElementById("remarks").replaceChildren(...data.remarks.map((remark) => html("p", { class: "warning" }, remark)));
}

function show(view) {
  const pinnedIn = (each) => (each.pinned?.sites.length ? each.pinned : null);
  // Timelines and surveys do not add up, so like the text report the sum has the largest process's.
  const single = view.processes ? (data.views.find((each) => each.surveys.length) ?? view) : view;
  const whose = () => single !== view && html("span", { class: "faint" }, `process ${label(single)}`);
  const charts = [
    single.timeline.length > 1 && timelineSection(single, whose()),
    view.sizes.some((amount) => amount.blocks) && sizesSection(view.sizes),
  ];
  const mapped = single.surveys.filter((survey) => survey.map.spans.length);
  const parts = [
    tiles(view),
    html("div", { class: "columns" }, charts),
    stacksSection(view.rankings.concat(pinnedIn(view) ?? [])),
    view.processes && processesSection(view),
    single.surveys.length && residentSection(single, pinnedIn(single), whose()),
    mapped.length && mapSection(mapped, whose()),
  ];
  selector.selectedIndex = data.views.indexOf(view);
  heading(view);
  document.getElementById("tip").hidden = true;
  document.querySelector("main").replaceChildren(...parts.filter(Boolean));
  fitAll();
}

if (data.views.length > 1) document.querySelector("header .bar").append(selector);
onresize = fitAll;
show(data.views[0]);
