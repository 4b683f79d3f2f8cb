// The verdict, the controls, and drawing the page from `state`.

// Focus stays with the control that had it, though that is made anew.
function update(changes) {
  const key = document.activeElement.dataset.key;
  const { view, position } = Object.assign(state, changes);
  const live = view.liveAt(position);
  const name = position === view.peak ? "the peak, " : position === failureOf(view)?.position ? "the failure, " : "";
  put("moment", `${size(total(live))} live`, view.end > view.start && ` at ${name}${view.describe(position)}`);
  const summary = view.refusal && `The stack of the failed request of ${size(view.refusal.bytes)}`;
  put("request", summary && view.origins[view.refusal.origin][0] && stackDetails("request", view.refusal.origin, summary, false));
  byId("calls").hidden = !view.hasFrames || !live.length || view.is_logged;
  if (view.end > view.start) drawTimeline();
  drawHolders(live);
  if (view.hasFrames) drawFlame(live);
  if (key) [...document.querySelectorAll("[data-key]")].find((node) => node.dataset.key === key)?.focus({ preventScroll: true });
}

function drawFindings(findings, notes) {
  const all = [...findings, ...notes.map((text, index) => ({ heading: index ? "" : "Note", text }))];
  put("findings", all.map(({ heading, text }) => [html("dt", {}, heading), html("dd", {}, text)]));
}

function drawComparison({ headline, figures, changes }) {
  const table = (name, rows) => rows.length && [row([name, "first", "second", "change"], "th"), rows.map((cells) => row(cells))];
  byId("comparison").hidden = false;
  put("change", headline);
  put("changed-figures", table("figure", figures));
  put("changed-holders", figures.length && table("holder at the peak", changes));
}

function show(view) {
  [...byId("views").children].forEach((button, index) => (button.ariaPressed = views[index] === view));
  const side = runs.indexOf(view.run);
  const pair = pairs.find(({ indices }) => indices[side] === view.index);
  if (pair) drawComparison(pair);
  view.twin = pair && views.find((other) => other.run !== view.run && other.index === pair.indices[1 - side]);
  put("headline", view.headline).className = view.has_failed ? "failed" : "";
  put("figures", view.figures.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
  const omitted = view.omitted ? [`The charts leave out the ${number(view.omitted)} smallest and briefest buffers.`] : [];
  drawFindings(view.findings, [...view.run.notes, ...omitted]);

  // A control is shown only where it changes something.
  const addsNames = (column) => view.origins.some((names) => view.names[names[column]] && names[column] !== names[1]);
  const groupings = GROUPINGS.filter((_, index) => index === 0 || addsNames(1 + index));
  const grouping = groupings.includes(state.grouping) ? state.grouping : "holder";
  put("grouping", groupings.map((name) => html("option", {}, name))).value = grouping;
  byId("grouping").parentNode.hidden = groupings.length === 1;
  view.hasFrames = view.stacks.length > 1;
  byId("unfold").parentNode.hidden = !view.hasFrames || !view.origins.some((_, origin) => view.framesOf(origin).some((frame) => frame.isFolded));
  byId("to-failure").hidden = !failureOf(view);
  byId("history").hidden = view.end === view.start;
  byId("live").hidden = !view.count || view.is_logged;
  const position = view.replay?.stop ?? view.peak;
  update({ view, grouping, position, from: view.start, to: view.end, chosen: null, drill: null, rows: FIRST_ROWS, opened: new Map() });
}

const title = runs.map((run) => run.title).join(" → ");
document.title = `${title} · highwater`;
put("title", title);
const tab = (view) => {
  const words = [pairs.length && view.run.title, view.title, view.has_failed ? "out of memory" : size(view.totals[view.peak])];
  return html("button", { class: view.has_failed ? "failed" : "", onclick: () => show(view) }, words.filter(Boolean).join(" · "));
};
put("views", views.map(tab)).hidden = views.length < 2;
byId("to-peak").onclick = () => moveTo(state.view.peak);
byId("to-failure").onclick = () => moveTo(failureOf(state.view).position);
byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("zoom-all").onclick = () => zoom(Infinity);
byId("grouping").onchange = ({ target }) => update({ grouping: target.value, chosen: null });
byId("unfold").onchange = ({ target }) => update({ unfolds: target.checked });
if (views.length) {
  show(views.find((view) => view.run === runs.at(-1)) ?? views[0]);
  let width = document.body.clientWidth;
  new ResizeObserver(() => width !== (width = document.body.clientWidth) && requestAnimationFrame(() => update({}))).observe(document.body);
} else {
  drawFindings([], runs.flatMap((run) => run.notes));
}
