// One moment: its holders, the stacks and buffers of the chosen one, and the flame graph.
const FIRST_ROWS = { holders: 12, stacks: 6, buffers: 5 };
const MORE_ROWS = 100;
const FLAME_ROW_PIXELS = 24;

// Largest first.
function grouped(buffers, keyOf) {
  return largestFirst([...Map.groupBy(buffers, keyOf)].map(([key, members]) => ({ key, members, bytes: total(members) })));
}

// The first items of a list and any that must be seen, the rest, and a button that shows more.
function cut(list, items, mustBeSeen = () => false) {
  const { true: shown = [], false: rest = [] } = Object.groupBy(items, (item, rank) => rank < state.rows[list] || mustBeSeen(item));
  const onclick = () => update({ rows: { ...state.rows, [list]: state.rows[list] + MORE_ROWS } });
  return [shown, rest, html("button", { class: "library", "data-key": list, onclick }, `${counted(rest.length, "other")}…`)];
}

const isSum = (buffer) => buffer.from <= state.view.summed;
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
  const figures = (members) => [size(total(members)), percent(total(members), whole), members.some(isSum) ? "" : number(members.length)];
  const [shown, rest, more] = cut("holders", groups, ({ key }) => key === chosen);
  const rows = shown.map(({ key, members }) => {
    const button = html("button", { "aria-pressed": key === chosen, "data-key": `group ${key}`, onclick: () => choose(key) }, swatch(key), key);
    return row([button, ...figures(members)]);
  });
  const others = rest.length && row([more, ...figures(rest.flatMap(({ members }) => members))]);
  put("holders", live.length && row([grouping, "size", "share", "buffers"], "th"), rows, others);

  const name = chosen ?? groups[0]?.key;
  const members = groups.find(({ key }) => key === name)?.members ?? [];
  put("chosen", members.length ? view.hasFrames && ["Stacks of ", name] : `${name ?? "It"} holds nothing at this moment.`);
  drawStacks(view.hasFrames ? members : []);
  drawBuffers((chosen === null ? live : members).filter((buffer) => !isSum(buffer)));
}

// Each is named by its innermost frame of those that the fewest others have.
function drawStacks(buffers) {
  const [shown, rest, more] = cut("stacks", grouped(buffers, ({ origin }) => state.view.origins[origin][0]));
  const texts = shown.map(({ members }) => visibleFrames(members[0].origin).map(({ text }) => text));
  const uses = Map.groupBy(texts.flatMap((stack) => [...new Set(stack)]), (text) => text);
  const details = shown.map(({ key, members, bytes }, rank) => {
    const telling = shown.length > 1 && texts[rank].toSorted((a, b) => uses.get(b).length - uses.get(a).length).at(-1);
    const summary = [html("b", {}, size(bytes)), !members.some(isSum) && ` in ${counted(members.length, "buffer")}`, telling && `, through ${telling}`];
    return stackDetails(`stack ${key}`, members[0].origin, summary, shown.length === 1);
  });
  put("stacks", details, rest.length && more);
}

function drawBuffers(buffers) {
  const { view, grouping } = state;
  const [shown, rest, more] = cut("buffers", largestFirst(buffers));
  const hasHistory = view.end > view.start;
  const rows = shown.map(({ origin, bytes, from, to }) => {
    const name = view.groupOf(origin, grouping);
    return row([[swatch(name), name], size(bytes), ...(hasHistory ? [view.event(from), to > view.end ? "never" : view.event(to)] : [])]);
  });
  const head = row(["largest buffers", "size", ...(hasHistory ? ["made", "freed"] : [])], "th");
  put("buffers", rows.length && head, rows, rest.length && row([more, size(total(rest)), ...(hasHistory ? ["", ""] : [])]));
}

// A node's `origin` and `depth` name its frame in a way that outlasts a change of moment or of folding.
function flameTree(live) {
  const newNode = (frame, origin, parent) => ({ ...frame, origin, parent, bytes: 0, groups: new Set(), children: new Map() });
  const root = newNode({ text: "all" });
  for (const { key: origin, bytes } of grouped(live, ({ origin }) => origin)) {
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
  let rows = 0;
  const boxes = (node, level, left, width, key) => {
    const only = node.groups.size === 1 ? [...node.groups][0] : null;
    const point = () => put("frame", caption(node));
    const attributes = {
      class: `${node.role ?? ""} ${chosen === null || node.groups.has(chosen) ? "" : "dim"}`,
      style: `left: ${100 * left}%; width: ${100 * width}%; top: ${FLAME_ROW_PIXELS * level}px; ${paint(only)}`,
      "aria-label": caption(node),
      "data-key": key,
      onclick: () => update({ drill: node.parent && { origin: node.origin, depth: node.depth }, chosen: only }),
      onpointerenter: point,
      onfocus: point,
    };
    const label = width * pixels > 48 && [tail(node.place || node.text), node.place && node.name && html("span", {}, node.name), html("span", {}, size(node.bytes))];
    rows = Math.max(rows, level + 1);
    let next = left;
    const children = (path[level + 1] ? [path[level + 1]] : largestFirst(node.children.values())).map((child) => {
      const share = Math.min(1, child.bytes / focus.bytes);
      return share * pixels >= 3 && boxes(child, level + 1, (next += share) - share, share, `${level} ${child.origin} ${child.depth}`);
    });
    return [html("button", attributes, label), children];
  };
  put("flame", boxes(path[0], 0, 0, 1, "all")).style.height = `${FLAME_ROW_PIXELS * rows}px`;
  put("frame", caption(focus));
}
