// One moment: its holders, the stacks and buffers of the chosen one, and the flame graph.
const FIRST_ROWS = { holders: 12, stacks: 6, buffers: 5 };
const MORE_ROWS = 100;
const FLAME_ROW_PIXELS = 24;

// Largest first.
function grouped(sums, keyOf) {
  return largestFirst([...Map.groupBy(sums, keyOf)].map(([key, members]) => ({ key, members, bytes: total(members) })));
}

// The first items of a list and any that must be seen, and the rest.
function cut(list, items, mustBeSeen = () => false) {
  const { true: shown = [], false: rest = [] } = Object.groupBy(items, (item, rank) => rank < state.rows[list] || mustBeSeen(item));
  return [shown, rest];
}

function showMore(list, count) {
  const onclick = () => update({ rows: { ...state.rows, [list]: state.rows[list] + MORE_ROWS } });
  return html("button", { class: "library", "data-key": list, onclick }, `${counted(count, "other")}…`);
}

const visibleFrames = (origin) => state.view.framesOf(origin).filter((frame) => state.unfolds || !frame.isFolded);

// A stack that opens to its frames, innermost first.
function stackDetails(key, origin, summary, isOpenAtFirst) {
  const items = visibleFrames(origin).reverse().map(({ text, role }) => html("li", { class: role }, text));
  const folded = state.view.framesOf(origin).length - items.length;
  const note = folded ? `${counted(folded, "frame")} folded` : !items.length && "The recording has no frames for it.";
  const onclick = () => state.opened.set(key, !details.open);
  const list = html("ol", {}, items, note && html("li", { class: "library" }, note));
  const details = html("details", {}, html("summary", { "data-key": key, onclick }, summary), list);
  details.open = state.opened.get(key) ?? isOpenAtFirst;
  return details;
}

function drawHolders(live) {
  const { view, grouping, chosen } = state;
  const [groups, whole] = [grouped(live, ({ origin }) => view.groupOf(origin, grouping)), total(live)];
  const figures = (members) => [size(total(members)), percent(total(members), whole), countOf(members) && number(countOf(members))];
  const [shown, rest] = cut("holders", groups, ({ key }) => key === chosen);
  const rows = shown.map(({ key, members }) => {
    const button = html("button", { "aria-pressed": key === chosen, "data-key": `group ${key}`, onclick: () => choose(key) }, swatch(key), key);
    return row([button, ...figures(members)]);
  });
  const others = rest.length && row([showMore("holders", rest.length), ...figures(rest.flatMap(({ members }) => members))]);
  put("holders", live.length && row([grouping, "size", "share", "buffers"], "th"), rows, others);

  const name = chosen ?? groups[0]?.key;
  const members = groups.find(({ key }) => key === name)?.members ?? [];
  put("chosen", members.length ? view.hasFrames && ["Stacks of ", name] : `${name ?? "It"} holds nothing at this moment.`);
  drawStacks(view.hasFrames ? members : []);
  drawBuffers(chosen === null ? live : members);
}

// Each is named by the frame that the fewest others have: if there are several, the innermost that is not folded.
function drawStacks(sums) {
  const [shown, rest] = cut("stacks", grouped(sums, ({ origin }) => state.view.origins[origin][0]));
  const frames = shown.map(({ members }) => state.view.framesOf(members[0].origin));
  const uses = Map.groupBy(frames.flatMap((stack) => [...new Set(stack.map(({ text }) => text))]), (text) => text);
  const details = shown.map(({ key, members, bytes }, rank) => {
    const telling = frames[rank].sort((a, b) => uses.get(b.text).length - uses.get(a.text).length || b.isFolded - a.isFolded).at(-1);
    const count = countOf(members) && ` in ${counted(countOf(members), "buffer")}`;
    const summary = [html("b", {}, size(bytes)), count, telling && shown.length > 1 && `, through ${telling.text}`];
    return stackDetails(`stack ${key}`, members[0].origin, summary, shown.length === 1);
  });
  put("stacks", details, rest.length && showMore("stacks", rest.length));
}

function drawBuffers(sums) {
  const { view, grouping } = state;
  const shown = view.largest(sums, state.rows.buffers);
  const hasHistory = view.end > view.start;
  const rows = shown.map(({ origin, bytes, from, to }) => {
    const name = view.groupOf(origin, grouping);
    return row([[swatch(name), name], size(bytes), ...(hasHistory ? [view.event(from), to > view.end ? "never" : view.event(to)] : [])]);
  });
  const head = row(["largest buffers", "size", ...(hasHistory ? ["made", "freed"] : [])], "th");
  const rest = countOf(sums) - shown.length;
  put("buffers", rows.length && head, rows, rest && row([showMore("buffers", rest)]));
}

// A node's `origin` and `depth` name its frame in a way that outlasts a change of moment or of folding.
function flameTree(live) {
  const newNode = (frame, origin, parent) => ({ ...frame, origin, parent, bytes: 0, groups: new Set(), children: new Map() });
  const root = newNode({ text: "all" }, null);
  for (const { origin, bytes } of live) {
    let node = root;
    for (const frame of [null, ...flamePath(origin)]) {
      if (frame && !node.children.has(frame.text)) node.children.set(frame.text, newNode(frame, origin, node));
      if (frame) node = node.children.get(frame.text);
      node.bytes += bytes;
      node.groups.add(state.view.groupOf(origin, state.grouping));
    }
  }
  return root;
}

function flamePath(origin) {
  const frames = visibleFrames(origin);
  return frames.length ? frames : [{ text: state.view.groupOf(origin, "holder"), depth: 0 }];
}

// The frame that was drilled into takes the whole width, and so do its callers.
function drawFlame(live) {
  const { drill, chosen } = state;
  const path = [flameTree(live)];
  for (const { text, depth } of drill ? flamePath(drill.origin) : []) {
    if (depth > drill.depth || !path.at(-1).children.has(text)) break;
    path.push(path.at(-1).children.get(text));
  }
  const [focus, pixels] = [path.at(-1), byId("flame").clientWidth];
  const caption = (node) => `${node.text}: ${size(node.bytes)}, ${percent(node.bytes, path[0].bytes)}`;
  const [boxes, pending] = [[], [{ node: path[0], level: 0, left: 0, width: 1 }]];
  let rows = 0;
  while (pending.length) {
    const { node, level, left, width } = pending.pop();
    const only = node.groups.size === 1 ? [...node.groups][0] : null;
    const point = () => put("frame", caption(node));
    const attributes = {
      class: `${node.role ?? ""} ${chosen === null || node.groups.has(chosen) ? "" : "dim"}`,
      style: `left: ${100 * left}%; width: ${100 * width}%; top: ${FLAME_ROW_PIXELS * level}px; ${paint(only)}`,
      "aria-label": caption(node),
      "data-key": `frame ${level} ${node.origin}`,
      onclick: () => update({ drill: node.parent && { origin: node.origin, depth: node.depth }, chosen: only }),
      onpointerenter: point,
      onfocus: point,
    };
    const label = width * pixels > 48 && [tail(node.place || node.text), node.place && node.name && html("span", {}, node.name), html("span", {}, size(node.bytes))];
    boxes.push(html("button", attributes, label));
    rows = Math.max(rows, level + 1);
    let next = left;
    const children = (path[level + 1] ? [path[level + 1]] : largestFirst(node.children.values())).map((child) => {
      const share = Math.min(1, child.bytes / focus.bytes);
      return { node: child, level: level + 1, left: (next += share) - share, width: share };
    });
    pending.push(...children.filter(({ width }) => width * pixels >= 3).reverse());
  }
  put("flame", boxes).style.height = `${FLAME_ROW_PIXELS * rows}px`;
  put("frame", caption(focus));
}
