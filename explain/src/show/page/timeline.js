// The timeline: live memory, stacked by group, under the curves of reserved memory.
const chart = byId("timeline");
const MIN_SPAN = 4;
// What was last drawn, and where a drag began.
let plot, dragStart;

// Round values from `low` to `high`, at most about `most` of them.
function ticks(low, high, most, unit = 1) {
  const rough = Math.max(1, (high - low) / most) / unit;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

// A curve's highest value in each column, or null where it has none.
function sampled({ points, end }, columns) {
  let [next, held] = [0, null];
  return columns.map((column) => {
    while (points[next]?.[0] < column.first) held = points[next++][1];
    let highest = points[next]?.[0] === column.first ? null : held;
    while (points[next]?.[0] < column.end) highest = Math.max(highest, (held = points[next++][1]));
    return column.first > end ? null : highest;
  });
}

// The other run's live memory, stretched over this one's events.
function twinCurve({ start, end, twin }) {
  const stretched = (position) => start + Math.floor(((position - twin.start) * (end - start + 1)) / (twin.end - twin.start + 1));
  const points = twin.columns(twin.start, twin.end, 4096).map(({ first, position }) => [stretched(first), twin.totals[position]]);
  return { name: `live in ${twin.run.title}, stretched to fit`, style: "twin", points, end };
}

// The bands that are in sight, from the bottom. A name of null is all other groups. Each column gets their bytes as `live`.
function stack(view, columns) {
  const groups = view.groups(state.grouping);
  const named = [...new Set([...palette(state.grouping), state.chosen])].flatMap((name) => groups.get(name) ?? []);
  // What is steadiest lies lowest, so that it does not ride on the rest.
  const names = named.sort((a, b) => b.area / b.most - a.area / a.most).map(({ name }) => name);
  const bandOf = view.origins.map((_, origin) => names.indexOf(view.groupOf(origin, state.grouping))).map((band) => (band < 0 ? names.length : band));
  const live = new Float64Array(names.length + 1);
  columns.forEach((column, index) => {
    view.walk(columns[index - 1]?.position ?? 0, column.position, (origin, bytes) => (live[bandOf[origin]] += bytes));
    column.live = live.slice();
  });
  const bands = [...names, null].map((name, band) => ({ name, band, bytes: named[band]?.most ?? 0 }));
  return bands.filter(({ band }) => columns.some(({ live }) => live[band]));
}

function drawTimeline() {
  const { view, from, to, position } = state;
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, top, bottom] = [58, Math.floor(width) - 2, 40, height - (view.steps.length ? 40 : 24)];
  const columns = view.columns(from, to, Math.max(1, right - left));
  const bands = stack(view, columns);
  const curves = [...view.curves, ...(view.twin ? [twinCurve(view)] : [])].map((curve) => ({ ...curve, values: sampled(curve, columns) }));
  const highest = Math.max(1, ...columns.map((column) => view.totals[column.position]), ...curves.flatMap((curve) => curve.values));
  const [roomName, roomBytes] = view.replay?.room ?? [];
  const room = roomName && (view.has_failed || roomBytes <= 1.5 * highest) ? roomBytes : null;
  const ceiling = 1.02 * Math.max(highest, room);

  const x = (position) => left + ((position - from) / (to - from + 1)) * (right - left);
  const y = (bytes) => +(bottom - (bytes / ceiling) * (bottom - top)).toFixed(1);
  const outline = (values) => {
    const edge = (position) => Math.round(x(position));
    const steps = columns.flatMap(({ first, end }, index) => (values[index] === null ? [] : `${edge(first)},${y(values[index])}H${edge(end)}`));
    return steps.length ? `M${steps.join("L")}` : "";
  };
  const area = (values, attributes) => {
    return svg("path", { d: `${outline(values.map((bytes) => bytes ?? 0))}V${bottom}H${left}Z`, ...attributes });
  };
  const line = (x1, y1, x2, y2, style) => svg("line", { x1, y1, x2, y2, class: style });
  // A label shifts as far as it must to stay inside.
  const text = (words, x, y, style = "") => {
    const half = words.length * 3.8;
    return svg("text", { x: clamp(x, half, width - half), y, "text-anchor": "middle", class: style }, words);
  };

  const power = powerOf(ceiling);
  const grid = ticks(0, ceiling, 7, 1024 ** power).map((bytes) => [
    line(left, y(bytes), right, y(bytes), "grid"),
    svg("text", { x: left - 6, y: y(bytes) + 4, "text-anchor": "end" }, `${+(bytes / 1024 ** power).toFixed(3)} ${UNITS[power]}`),
  ]);
  const most = Math.max(2, (right - left) / 90);
  // The axis counts events, which take unequal times. Where there are times, its ticks say those.
  const labels = ticks(from - view.start, to - view.start, most).map((event) => [view.start + event, view.time(view.start + event + 1)]);
  const hasTimes = view.thinned || labels.every(([, time], index) => time && time !== labels[index - 1]?.[1]);
  const events = labels.map(([at, time]) => text(hasTimes ? (time ?? "") : number(at - view.start), x(at + 0.5), bottom + 16));
  const [firstStep, lastStep] = [from, to].map((edge) => view.steps.findLastIndex((start) => start <= edge) + 1);
  const steps = ticks(Math.max(1, firstStep), Math.min(lastStep, view.steps.length - 1), view.thinned ? most / 2 : most).map((step) => {
    const [start, end] = [view.steps[step - 1], view.steps[step]].map((edge) => clamp(x(edge + 1), left, right));
    return [line(start, top, start, bottom + 36, "grid"), end > start && text(view.stepName(step), (start + end) / 2, bottom + 33, "step")];
  });
  const heights = columns.map(() => 0);
  const layers = bands.map(({ name, band }) => {
    const below = outline(heights);
    columns.forEach(({ live }, index) => (heights[index] += live[band]));
    const d = `${outline(heights)}V${bottom}H${left}Z${below}V${bottom}H${left}Z`;
    return svg("path", { d, "fill-rule": "evenodd", class: `band ${dimmed(name)}`, style: paint(name) });
  });
  const mark = (at, words, level, style) => {
    return from <= at && at <= to && [line(x(at + 0.5), level + 4, x(at + 0.5), bottom, `mark ${style}`), text(words, x(at + 0.5), level, `label ${style}`)];
  };
  const failure = failureOf(view);
  put(
    "timeline",
    curves.filter(({ style }) => style !== "twin").map(({ values }) => area(values, { class: "idle" })),
    grid, events, layers, steps,
    curves.map(({ values, style }) => svg("path", { d: outline(values), class: `curve ${style}` })),
    room !== null && [line(left, y(room), right, y(room), "mark failed"), text(`${roomName} ${size(room)}`, left + 64, y(room) + 14, "label failed")],
    view.thinned && mark(view.thinned[0], "every event from here", bottom - 6 - (bottom - top) / 1.08, ""),
    failure && mark(failure.position, failure.label, 13, "failed"),
    mark(view.peak, `peak ${size(view.totals[view.peak])}`, 30, ""),
    from <= position && position <= to && [
      line(x(position + 0.5), top, x(position + 0.5), bottom, "picked"),
      svg("circle", { cx: x(position + 0.5), cy: y(view.totals[position]), r: 4.5 }),
    ],
    svg("rect", { id: "cursor", y: top, height: bottom - top }),
  );
  plot = { left, right, columns, bands, curves, bytesAt: (y) => ((bottom - y) / (bottom - top)) * ceiling };

  const entry = ({ name }) => {
    if (name === null) return html("span", { class: dimmed(false) }, swatch(name), "others");
    return html("button", { class: dimmed(name), "data-key": `band ${name}`, onclick: () => choose(name) }, swatch(name), tail(name));
  };
  put("legend", largestFirst(bands).map(entry), curves.map((curve) => html("span", {}, curveName(curve))));
  const thinned = view.thinned && `Of the first ${number(view.thinned[1])} events only some moments are kept, the peak among them.`;
  put("range", from < view.thinned?.[0] ? thinned : `Events ${number(view.eventNumber(from))} to ${number(view.eventNumber(to))}.`);
  Object.assign(chart, { ariaValueMin: view.start, ariaValueMax: view.end, ariaValueNow: position, ariaValueText: view.describe(position) });
  byId("zoom-out").ariaDisabled = byId("zoom-all").ariaDisabled = from === view.start && to === view.end;
  byId("zoom-in").ariaDisabled = to - from <= MIN_SPAN;
}

const curveName = ({ name, style }) => [html("i", { class: `swatch ${style}` }), tail(name)];

// Where a replay stopped, or else where the recording has a failed request.
function failureOf({ replay, refusal }) {
  if (replay && replay.stop !== null) return { position: replay.stop, label: "the replay stops" };
  return refusal && { position: refusal.position, label: `${size(refusal.bytes)} refused` };
}

// The range of `span` events that starts nearest to `wanted`.
function range(wanted, span) {
  const { start, end } = state.view;
  const length = Math.min(end - start, Math.max(MIN_SPAN, Math.round(span)));
  const from = clamp(Math.round(wanted), start, end - length);
  return { from, to: from + length };
}

// About the chosen moment, if that is in sight.
function zoom(factor) {
  const { from, to, position } = state;
  const centre = from <= position && position <= to ? position : (from + to) / 2;
  update(range(centre - ((to - from) * factor) / 2, (to - from) * factor));
}

// The zoom stays, and the range follows the moment.
function moveTo(wanted) {
  const { view, from, to } = state;
  const position = clamp(wanted, view.start, view.end);
  update({ position, ...((position < from || position > to) && range(position - (to - from) / 2, to - from)) });
}

const pointerX = (event) => clamp(event.clientX - chart.getBoundingClientRect().left, plot.left, plot.right - 0.01);
const columnAt = (x) => Math.floor(((x - plot.left) / (plot.right - plot.left)) * plot.columns.length);

chart.onpointermove = (event) => {
  const [x, tip] = [pointerX(event), byId("tip")];
  const { position, live } = plot.columns[columnAt(x)];
  fill(byId("cursor"), { x: Math.min(x, dragStart ?? x), width: Math.max(1, Math.abs(x - (dragStart ?? x))) }, []);
  const rows = [
    ...plot.curves.map((curve) => [curveName(curve), curve.values[columnAt(x)]]),
    [html("b", {}, `Live at ${state.view.describe(position)}`), state.view.totals[position]],
    ...plot.bands.toReversed().map(({ name, band }) => [[swatch(name), tail(name ?? "others")], live[band] || null]),
  ];
  put("tip", rows.map(([name, bytes]) => bytes !== null && [html("span", {}, name), html("span", {}, size(bytes))])).hidden = false;
  tip.style.left = `${Math.max(0, x + 14 + tip.offsetWidth < plot.right ? x + 14 : x - 14 - tip.offsetWidth)}px`;
};
chart.onpointerdown = (event) => {
  dragStart = pointerX(event);
  chart.setPointerCapture(event.pointerId);
};
chart.onpointerup = (event) => {
  if (dragStart === undefined) return;
  const [low, high] = [dragStart, pointerX(event)].sort((a, b) => a - b);
  const [first, last] = [plot.columns[columnAt(low)], plot.columns[columnAt(high)]];
  chart.onpointerleave();
  if (high - low > 5) return update(range(first.first, last.end - 1 - first.first));
  let above = plot.bytesAt(event.clientY - chart.getBoundingClientRect().top);
  const band = above >= 0 && plot.bands.find(({ band }) => (above -= last.live[band]) < 0);
  update({ position: last.position, chosen: band?.name ?? null });
};
chart.onpointerleave = () => {
  dragStart = undefined;
  byId("tip").hidden = true;
  byId("cursor").setAttribute("width", 0);
};
chart.onkeydown = (event) => {
  const stride = event.shiftKey ? Math.ceil((state.to - state.from) / 50) : 1;
  const moves = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity };
  const zooms = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity };
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key in moves) moveTo(state.position + moves[event.key]);
  else if (event.key in zooms) zoom(zooms[event.key]);
  else return;
  event.preventDefault();
};
