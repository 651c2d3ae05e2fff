// Resident memory by part and over time, and the sizes of allocations.

const PART_COLOURS = ["live", "internal", "pinned", "returnable", "bookkeeping", "files", "other"];
const PLOT = { height: 220, left: 62, right: 18, top: 16, bottom: 22 };

const resident = (survey) => sum(survey.parts.map(([, , size]) => size));

/** A profile that lacks the peak's own time has that of the timeline's highest point. */
const peakTime = (peak) => (peak.roughly ? "about " : "") + duration(peak.microseconds);

function surveyTime(survey, { peak, timeline }) {
  const time = `, ${duration(survey.microseconds)} ${survey.elsewhere ? "into another run" : "in"}`;
  const apart = survey.atPeak && peak && Math.abs(peak.microseconds - survey.microseconds) > (timeline.at(-1)?.microseconds ?? 0) / 20;
  return apart ? `${time}, at a high of about the same size as the peak at ${peakTime(peak)}` : time;
}

function residentSection(view, pinned, whose) {
  const { surveys } = view;
  const most = largest(surveys.map(resident));
  const bars = surveys.flatMap((survey) => [
    html("div", {}, html("b", {}, bytes(resident(survey))), ` resident ${survey.occasion}`,
      html("span", { class: "faint" }, surveyTime(survey, view))),
    html("div", { class: "stack", style: `width:${percent(resident(survey), most)}` },
      survey.parts.map(([name, meaning, size], part) =>
        size && withTip(html("i", { style: `flex:${size} 0 0;background:var(--${PART_COLOURS[part]})` }),
          () => [`${name}: ${bytes(size)} (${percent(size, resident(survey))})`, meaning]))),
  ]);
  const compared = data.difference && surveys.length === 2;
  const rows = surveys[0].parts.map(([name, meaning], part) => {
    const sizes = surveys.map((survey) => survey.parts[part][2]);
    const cells = sizes.map(bytes).concat(compared ? [change(sizes[1] - sizes[0])] : []);
    return html("tr", {}, html("td", { class: "name" }, swatch(PART_COLOURS[part]), name),
      cells.map((cell) => html("td", { class: "number" }, cell)), html("td", { class: "faint wide" }, meaning));
  });
  const heads = surveys.map((survey) => survey.occasion).concat(compared ? ["change"] : []);
  const table = html("table", { class: "parts" },
    html("tr", {}, html("th", {}), heads.map((head) => html("th", { class: "number" }, head)), html("th", { class: "wide" })), rows);
  const pinners = pinned && html("div", {},
    html("h3", {}, `${pinned.title}: ${change(pinned.total.bytes)}`, html("span", {}, " of free space, held by these live blocks")),
    siteTable(pinned, 5));
  return section("Why it is this large", whose, bars, html("div", { class: "columns" }, html("div", {}, table), pinners));
}

/** Round values from 0 that cover `most` in a few steps. */
function ticks(most, base) {
  const power = base ** Math.floor(Math.log(Math.max(most / 4, 1)) / Math.log(base));
  const step = power * [1, 2, 5, 10].find((factor) => most / (power * factor) <= 5);
  return Array.from({ length: Math.max(1, Math.ceil(most / step)) + 1 }, (_, index) => index * step);
}

/** A chart with its grid, and the function from a value to its height. */
function plot(width, levels, format, label) {
  const y = (value) => PLOT.top + ((levels.at(-1) - value) / (levels.at(-1) - levels[0])) * (PLOT.height - PLOT.top - PLOT.bottom);
  const grid = levels.flatMap((level) => [
    svg("line", { x1: PLOT.left, x2: width - PLOT.right, y1: y(level), y2: y(level), stroke: "var(--rule)" }),
    svg("text", { x: PLOT.left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)),
  ]);
  return [svg("svg", { width, height: PLOT.height, role: "img", "aria-label": label }, grid), y];
}
const axisLabel = (x, text) => svg("text", { x, y: PLOT.height - 5, "text-anchor": "middle" }, text);

function timelineSection({ timeline, surveys, peak }, whose) {
  const series = [["resident", "files"], ["live", "live"]];
  // The peak may lie between two readings, and only its live memory is known.
  const moments = timeline.concat(peak && !peak.roughly ? peak : []).sort((a, b) => a.microseconds - b.microseconds);
  const before = surveys.filter((survey) => survey.isBefore && !survey.elsewhere);
  const events = (peak ? [[peak.microseconds, `peak, ${peakTime(peak)}`]] : [])
    .concat(before.map((survey) => [survey.microseconds, survey.occasion]));
  const chart = fitted((width) => {
    const end = Math.max(timeline.at(-1).microseconds, peak?.microseconds ?? 0);
    const most = largest([peak?.live ?? 0, ...timeline.flatMap((moment) => [moment.live, moment.resident])]);
    const [node, y] = plot(width, ticks(most, 2), bytes, "Live and resident memory over time");
    const x = (time) => PLOT.left + (time / end) * (width - PLOT.left - PLOT.right);
    for (const [key, name] of series) {
      const known = moments.filter((moment) => key in moment);
      const points = known.map((moment) => `${x(moment.microseconds)},${y(moment[key])}`).join(" ");
      const floor = `${x(known.at(-1).microseconds)},${y(0)} ${x(timeline[0].microseconds)},${y(0)}`;
      node.append(
        svg("polygon", { points: `${points} ${floor}`, fill: `var(--${name})`, opacity: 0.2 }),
        svg("polyline", { points, fill: "none", stroke: `var(--${name})`, "stroke-width": 2, "stroke-linejoin": "round" }));
    }
    const unit = end > 7.2e9 ? 3.6e9 : end > 1.8e8 ? 6e7 : 1;
    const times = ticks(end / unit, 10).map((time) => time * unit).filter((time) => time <= end);
    node.append(...times.map((time) => axisLabel(x(time), duration(time))));
    const upright = (at, style) => svg("line", { x1: at, x2: at, y1: PLOT.top, y2: y(0), stroke: "var(--faint)", ...style });
    for (const [time, name] of events.filter(([time]) => time <= end)) {
      const at = x(time);
      node.append(upright(at, { class: "event", "stroke-dasharray": "3 3" }),
        svg("text", { class: "event", x: at, y: 11, "text-anchor": at > width / 2 ? "end" : "start" }, name));
    }
    const cursor = node.appendChild(upright(-9, {}));
    return withTip(node, (pointer) => {
      const distance = (moment) => Math.abs(x(moment.microseconds) - pointer);
      const moment = moments.reduce((best, next) => (distance(next) < distance(best) ? next : best));
      for (const side of ["x1", "x2"]) cursor.setAttribute(side, x(moment.microseconds));
      return [duration(moment.microseconds), ...series.map(([key]) => key in moment && `${key}: ${bytes(moment[key])}`)];
    });
  });
  return section("Memory over time", [whose, legend(series.map(([key, name]) => [name, key]))], chart);
}

function sizesSection(sizes) {
  const used = sizes.flatMap((amount, power) => (amount.blocks ? [power] : []));
  const buckets = sizes.map((amount, power) => ({ ...amount, power })).slice(Math.min(used[0], 4), Math.max(used.at(-1), 16) + 1);
  const compact = new Intl.NumberFormat("en-US", { notation: "compact" }).format;
  let key;
  const chart = fitted((width) => {
    const [base, format] = key === "bytes" ? [2, bytes] : [10, compact];
    const [up, down] = [1, -1].map((side) => largest(buckets.map((bucket) => side * bucket[key])));
    const levels = ticks(Math.max(up, down), base);
    const covering = (most) => levels.filter((level, index) => index && levels[index - 1] < most);
    const both = [...covering(down).reverse().map((level) => -level), 0, ...covering(down ? up : Math.max(up, 1))];
    const [node, y] = plot(width, both, format, "Sizes of allocations");
    const step = (width - PLOT.left - PLOT.right) / buckets.length;
    buckets.forEach((bucket, index) => {
      const x = PLOT.left + index * step;
      const height = bucket[key] ? Math.max(1.5, Math.abs(y(0) - y(bucket[key]))) : 0;
      const [top, fill] = bucket[key] < 0 ? [y(0), "shrunk"] : [y(0) - height, data.difference ? "grown" : "live"];
      node.append(svg("rect", { x: x + 1, width: step - 2, y: top, height, rx: 1.5, fill: `var(--${fill})` }));
      if (index % Math.ceil(54 / step) === 0) node.append(axisLabel(x + step / 2, `≤${bytes(2 ** bucket.power)}`));
    });
    return withTip(node, (x) => {
      const bucket = buckets[Math.floor((x - PLOT.left) / step)];
      const share = (key) => (data.difference ? "" : ` (${percent(bucket[key], sum(buckets.map((each) => each[key])))})`);
      return bucket && [
        `${bucket.power ? `Over ${bytes(2 ** (bucket.power - 1))}, up` : "Up"} to ${bytes(2 ** bucket.power)}`,
        sign(bucket.blocks) + counted(bucket.blocks, "allocation") + share("blocks"),
        change(bucket.bytes) + share("bytes"),
      ];
    });
  });
  const choice = tabs(["By count", "By bytes"], (index) => ((key = ["blocks", "bytes"][index]), chart.redraw()));
  return section("Allocation sizes", choice, chart);
}
