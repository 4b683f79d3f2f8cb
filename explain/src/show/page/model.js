// The data, as mod.rs and tables.rs lay it out. A position counts events: 0 is before the first.
const byId = (id) => document.getElementById(id);
const [runs, pairs] = JSON.parse(byId("data").textContent);
const GROUPINGS = ["holder", "tag", "phase", "operator", "kind", "module", "keeper"];
const COLOURS = ["#4a86c5", "#f0a03c", "#45a886", "#9a74c4", "#e0738f", "#6cc3dc", "#b3b844", "#a9774f", "#5d62c9", "#e6cf55"];
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

const powerOf = (bytes) => Math.max(0, UNITS.findLastIndex((_, power) => bytes >= 1024 ** power));
const number = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const total = (items) => items.reduce((sum, { bytes }) => sum + bytes, 0);
const countOf = (sums) => sums.reduce((all, { count }) => all + count, 0);
const largestFirst = (items) => [...items].sort((a, b) => b.bytes - a.bytes);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

// As in text.rs. Rust rounds a tie to even and JavaScript rounds it up, so they differ at a quarter.
function size(bytes) {
  const power = powerOf(bytes);
  const value = bytes / 1024 ** power;
  return `${(value % 1 === 0.25 ? value - 0.05 : value).toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

function percent(part, whole) {
  const share = Math.round((part * 100) / Math.max(1, whole));
  return share === 0 && part ? "<1%" : share === 100 && part < whole ? "99%" : `${share}%`;
}

// Users' names reach the page only through here, as text nodes and attributes.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS(byId("timeline").namespaceURI, tag), attributes, children);
const put = (id, ...children) => fill(byId(id), {}, children);
const tail = (text) => html("div", { class: "tail" }, html("bdi", { dir: "ltr" }, text));
const row = (cells, tag = "td") => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));

// One device of one run.
class View {
  constructor(facts, run) {
    Object.assign(this, facts, run.tables, { run, groupsBy: {}, count: facts.buffers.length / 4 });
    // At each position, the buffer that came (from 1) or went (from -1), and the bytes that were live.
    this.changes = new Int32Array(this.end + 1);
    this.totals = new Float64Array(this.end + 1);
    const { buffers, changes, totals } = this;
    for (let i = 0, from = 0; i < this.count; i++) {
      const life = buffers[4 * i + 1];
      buffers[4 * i] = from += buffers[4 * i];
      buffers[4 * i + 1] = life ? from + life : this.end + 1;
      changes[from] = i + 1;
      if (life) changes[from + life] = -i - 1;
    }
    this.walk(0, this.end, (origin, bytes, position) => (totals[position] = bytes));
    for (let position = 1; position <= this.end; position++) totals[position] += totals[position - 1];
  }

  // Tells `visit` of each event after position `from`, up to `to`, unless its buffer was left out.
  walk(from, to, visit) {
    for (let position = from + 1; position <= to; position++) {
      const change = this.changes[position];
      const at = 4 * (Math.abs(change) - 1);
      if (change) visit(this.buffers[at + 2], Math.sign(change) * this.buffers[at + 3], position);
    }
  }

  groupOf(origin, grouping) {
    return this.names[this.origins[origin][1 + GROUPINGS.indexOf(grouping)]] || `(no ${grouping})`;
  }

  // By name, the `most` that each group ever holds, and its `area` on the timeline.
  groups(grouping) {
    if (this.groupsBy[grouping]) return this.groupsBy[grouping];
    const groups = (this.groupsBy[grouping] = new Map());
    const ofOrigin = this.origins.map((_, origin) => {
      const name = this.groupOf(origin, grouping);
      return groups.get(name) ?? groups.set(name, { name, live: 0, most: 0, area: 0 }).get(name);
    });
    this.walk(0, this.end, (origin, bytes, position) => {
      const group = ofOrigin[origin];
      group.most = Math.max(group.most, (group.live += bytes));
      group.area += bytes * (this.end + 1 - position);
    });
    return groups;
  }

  // Splits a range in up to `most` columns, each at its highest event, so that no peak is lost.
  columns(from, to, most) {
    const count = Math.min(most, to - from + 1);
    return Array.from({ length: count }, (_, column) => {
      const [first, end] = [column, column + 1].map((edge) => from + Math.floor((edge * (to - from + 1)) / count));
      let position = first;
      for (let next = first; next < end; next++) if (this.totals[next] > this.totals[position]) position = next;
      return { first, end, position };
    });
  }

  // The sums of the buffers that are live at a position, by origin. `places` are where those are in `buffers`.
  liveAt(position) {
    const [sums, { buffers }] = [new Map(), this];
    for (let at = 0; at < buffers.length && buffers[at] <= position; at += 4) {
      if (buffers[at + 1] <= position) continue;
      const origin = buffers[at + 2];
      const sum = sums.get(origin) ?? sums.set(origin, { origin, bytes: 0, count: 0, places: [] }).get(origin);
      sum.bytes += buffers[at + 3];
      if (buffers[at] <= this.summed) continue;
      sum.count += this.counts[at / 4] ?? 1;
      if (!this.counts[at / 4]) sum.places.push(at);
    }
    return largestFirst(sums.values());
  }

  // Of the buffers in those sums.
  largest(sums, count) {
    const [found, { buffers }] = [[], this];
    for (const { origin, places } of sums) {
      for (const at of places) {
        if (found.length === count && buffers[at + 3] <= found.at(-1).bytes) continue;
        const buffer = { origin, from: buffers[at], to: buffers[at + 1], bytes: buffers[at + 3] };
        found.splice(found.findLastIndex(({ bytes }) => bytes >= buffer.bytes) + 1, 0, buffer);
        found.length = Math.min(found.length, count);
      }
    }
    return found;
  }

  // Outermost first. What launched the user's code, such as a notebook, is folded, and so is PyTorch's and Python's own.
  framesOf(origin) {
    const frames = [];
    for (let stack = this.origins[origin][0]; stack; stack = this.stacks[stack][0]) {
      const [place, name, role] = this.frames[this.stacks[stack][1]];
      frames.push({ place: this.names[place], name: this.names[name], role });
    }
    const firstOwn = frames.reverse().findIndex((frame) => frame.role === "own");
    const isAllRuntime = frames.every((frame) => frame.role === "runtime");
    return frames.map((frame, depth) => {
      const text = [frame.place, frame.name].filter(Boolean).join(" in ");
      return { ...frame, text, depth, isFolded: depth < firstOwn || (frame.role === "runtime" && !isAllRuntime) };
    });
  }

  // The event that leads to a position, by its line if the file has lines.
  event(position) {
    const [first, line] = this.lines.findLast(([first]) => first <= position) ?? [];
    if (line) return `line ${number(line + position - first)}`;
    if (position <= this.start) return "the start";
    return position < this.thinned?.[0] ? (this.time(position) ?? "an early moment") : `event ${number(this.eventNumber(position))}`;
  }

  eventNumber(position) {
    const [from, before] = this.thinned ?? [this.start, 0];
    return position - from + before;
  }

  // Since the first event, if the file has times.
  time(position) {
    const seconds = this.times.findLast(([from]) => from <= position)?.[1];
    if (seconds === undefined) return null;
    const [length, unit] = [[3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
    return `${+(seconds / length).toPrecision(3)} ${unit}`;
  }

  // The steps that lie between two of `steps`, by the place of the second.
  stepName(place) {
    const [first, last] = this.step_numbers.length ? [this.step_numbers[place - 1] + 1, this.step_numbers[place]] : [place, place];
    return first === last ? `${this.step_word} ${number(last)}` : `${this.step_word}s ${number(first)}–${number(last)}`;
  }

  describe(position) {
    const step = this.steps.findLastIndex((start) => start < position) + 1;
    return this.event(position) + (step && step < this.steps.length ? `, in ${this.stepName(step)}` : "");
  }
}

const views = runs.flatMap((run) => run.views.map((facts) => new View(facts, run)));

// The names that get a colour. They are the same for every device and run.
const palettes = {};
function palette(grouping) {
  if (!palettes[grouping]) {
    const shares = (view) => [...view.groups(grouping).values()].map(({ name, most }) => ({ name, share: most / view.totals[view.peak] }));
    const ranked = views.flatMap(shares).filter(({ share }) => share > 0).sort((a, b) => b.share - a.share);
    palettes[grouping] = [...new Set(ranked.map(({ name }) => name))].slice(0, COLOURS.length);
  }
  return palettes[grouping];
}

// All that the reader has chosen. `update` in main.js changes it, and draws the page from it.
const state = { grouping: GROUPINGS[0], chosen: null, unfolds: false };
const paint = (name) => {
  const colour = COLOURS[palette(state.grouping).indexOf(name)];
  return `--colour: ${colour ?? (name && name === state.chosen ? "var(--accent)" : "var(--other)")}`;
};
const swatch = (name) => html("i", { class: "swatch", style: paint(name) });
const dimmed = (name) => (state.chosen === null || state.chosen === name ? "" : "dim");
const choose = (name) => update({ chosen: state.chosen === name ? null : name });
