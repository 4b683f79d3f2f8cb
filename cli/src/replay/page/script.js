'use strict';
// Users' text reaches the page through text nodes alone.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId('data').textContent);
const { peak } = data;
const sum = values => values.reduce((a, b) => a + b, 0);
const points = data.points.map(([event, reserved, ...bands]) => ({ event, reserved, bands, total: sum(bands) }));

const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB'];
const unitOf = bytes => Math.max(0, Math.floor(Math.log2(bytes) / 10));
const count = value => value.toLocaleString('en-US');
const size = (bytes, unit = unitOf(bytes)) => `${+(bytes / 1024 ** unit).toFixed(2)} ${UNITS[unit]}`;
const share = bytes => (peak.requested_bytes ? `${((100 * bytes) / peak.requested_bytes).toFixed(1)}%` : '–');

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId('chart').namespaceURI, tag), attributes, children);
const label = (text, swatch) => html('div', { class: 'label', title: text }, html('i', swatch), text);
const colour = band => ({ style: `background: var(--band${band})` });
const bandLabels = () => data.bands.map((name, band) => label(data.is_tagged ? name : 'requested', colour(band)));
const reservedLabel = () => label('reserved', { class: 'reserved' });

function describe() {
  document.title = `${data.title} · highwater`;
  byId('title').append(data.title);
  byId('setting').append(`${count(data.events)} events of pass ${data.pass} on ${data.setting}`);
  Object.assign(byId('failure'), { hidden: !data.failure, textContent: data.failure });
  const ratio = peak.requested_bytes ? `${(data.peak_reserved_bytes / peak.requested_bytes).toFixed(3)}×` : '–';
  const figure = (name, value, title = '') => html('div', { title }, html('dt', {}, name), html('dd', {}, value));
  byId('figures').append(
    figure('Peak requested', size(peak.requested_bytes), `${count(peak.requested_bytes)} bytes`),
    figure('Peak reserved', size(data.peak_reserved_bytes), `${count(data.peak_reserved_bytes)} bytes`),
    figure('Reserved ÷ requested', ratio),
    figure('Buffers at the peak', count(peak.buffers)),
  );
  byId('legend').append(...bandLabels(), reservedLabel());

  const addRow = (id, name, bytes, ...rest) => {
    const cells = [size(bytes), share(bytes), ...rest].map(text => html('td', {}, text));
    byId(id).querySelector('tbody').append(html('tr', {}, html('td', { class: 'name' }, name), ...cells));
  };
  const atPeak = points.find(point => point.event === peak.event)?.bands ?? [];
  const bands = atPeak.map((bytes, band) => ({ bytes, band })).filter(row => row.bytes).sort((a, b) => b.bytes - a.bytes);
  for (const { bytes, band } of bands) addRow('tags', label(data.bands[band], colour(band)), bytes);
  for (const { bytes, tag, band, line, freed_line } of peak.largest) {
    addRow('buffers', label(tag, colour(band)), bytes, count(line), freed_line ? count(freed_line) : 'not freed');
  }
  byId('tables').classList.toggle('untagged', !data.is_tagged);
}

// Round values from `low` to `high`, at most about `most` of them.
function ticks(low, high, most, unit = 1) {
  const rough = Math.max(1, (high - low) / most) / unit;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find(factor => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

const chart = byId('chart');
const WHOLE = [0, data.events + 1];
let [from, to] = WHOLE;
let view;

// The highest point under each pixel, so that no spike is lost. It holds until the next column.
function columnsOf(x) {
  const columns = [];
  const first = Math.max(0, points.findLastIndex(point => point.event <= from));
  for (const point of points.slice(first).filter(point => point.event <= to)) {
    const left = Math.floor(x(Math.max(point.event, from)));
    const last = columns.at(-1);
    if (last?.left !== left) columns.push({ ...point, left });
    else Object.assign(last, point.total > last.total && point, { reserved: Math.max(last.reserved, point.reserved) });
  }
  return columns;
}

function draw() {
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, top, bottom] = [62, width - 6, 30, height - 24];
  const limit = data.limit_bytes <= 1.5 * data.peak_reserved_bytes || data.failure ? data.limit_bytes : null;
  const ceiling = 1.03 * Math.max(data.peak_reserved_bytes, limit, 1);
  const x = event => left + ((event - from) / (to - from)) * (right - left);
  const y = bytes => (bottom - (bytes / ceiling) * (bottom - top)).toFixed(1);
  const columns = columnsOf(x);
  const steps = bytesOf => columns.map(column => `H${column.left}V${y(bytesOf(column))}`).join('');
  const outline = bytesOf => `M${left},${bottom}${steps(bytesOf)}H${right}`;
  const area = (bytesOf, attributes) => svg('path', { d: `${outline(bytesOf)}V${bottom}Z`, ...attributes });
  const across = (bytes, name) => svg('line', { class: name, x1: left, x2: right, y1: y(bytes), y2: y(bytes) });
  const text = (words, x, y, anchor, name = '') => svg('text', { x, y, 'text-anchor': anchor, class: name }, words);
  const anchorAt = (x, room) => (x < left + room ? 'start' : x > right - room ? 'end' : 'middle');

  const parts = [area(column => column.reserved, { class: 'idle' })];
  for (const bytes of ticks(0, ceiling, 8, 1024 ** unitOf(ceiling))) {
    parts.push(across(bytes, 'grid'), text(size(bytes, unitOf(ceiling)), left - 8, +y(bytes) + 4, 'end'));
  }
  for (const event of ticks(from, to, Math.max(2, (right - left) / 100))) {
    parts.push(text(count(event), x(event), height - 6, x(event) > right - 30 ? 'end' : 'middle'));
  }
  for (const band of [...data.bands.keys()].reverse()) {
    parts.push(area(column => sum(column.bands.slice(0, band + 1)), { fill: `var(--band${band})` }));
  }
  parts.push(svg('path', { class: 'reserved', d: outline(column => column.reserved) }));
  if (limit !== null) {
    parts.push(across(limit, 'limit'), text(`limit ${size(limit)}`, left + 4, +y(limit) + 14, 'start', 'alarm'));
  }
  if (data.failure && to === WHOLE[1]) {
    parts.push(svg('line', { class: 'limit', x1: right, x2: right, y1: top, y2: bottom }));
    parts.push(text('failed here', right - 6, bottom - 8, 'end', 'alarm'));
  }
  if (peak.line && from <= peak.event && peak.event <= to) {
    const at = x(peak.event);
    parts.push(
      svg('line', { class: 'mark', x1: at, x2: at, y1: top - 8, y2: bottom }),
      svg('circle', { cx: at, cy: y(peak.requested_bytes), r: 4.5 }),
      text(`peak ${size(peak.requested_bytes)} at line ${count(peak.line)}`, at, top - 13, anchorAt(at, 100), 'peak'),
    );
  }
  const cursor = svg('rect', { class: 'cursor', y: top, height: bottom - top });
  chart.replaceChildren(...parts, cursor);
  view = { left, right, columns, cursor };
  byId('reset').hidden = from === WHOLE[0] && to === WHOLE[1];
}

let dragStart = null;
const pointerX = event => Math.min(view.right, Math.max(view.left, event.clientX - chart.getBoundingClientRect().left));

function showTip(event) {
  const [at, tip] = [pointerX(event), byId('tip')];
  const start = dragStart ?? at;
  fill(view.cursor, { x: Math.min(start, at), width: Math.max(1, Math.abs(at - start)) }, []);
  const column = view.columns.findLast(column => column.left <= at);
  tip.hidden = !column;
  if (!column) return;
  const rows = [['after event', count(column.event)], [reservedLabel(), size(column.reserved)]];
  if (data.is_tagged) rows.push(['requested', size(column.total)]);
  rows.push(...bandLabels().map((name, band) => [name, size(column.bands[band])]).reverse());
  tip.replaceChildren(...rows.flat().map(cell => html('div', {}, cell)));
  tip.style.left = `${Math.max(0, at + 14 + tip.offsetWidth < view.right ? at + 14 : at - 14 - tip.offsetWidth)}px`;
}

function zoom(range) {
  [from, to] = range;
  byId('tip').hidden = true;
  draw();
}

chart.onpointermove = showTip;
chart.onpointerdown = event => {
  dragStart = pointerX(event);
  chart.setPointerCapture(event.pointerId);
  showTip(event);
};
chart.onpointerup = event => {
  const [low, high] = [dragStart ?? pointerX(event), pointerX(event)].sort((a, b) => a - b);
  const eventAt = x => from + ((x - view.left) / (view.right - view.left)) * (to - from);
  dragStart = null;
  if (high - low > 5) zoom([Math.floor(eventAt(low)), Math.ceil(eventAt(high))]);
};
chart.onpointerleave = () => {
  dragStart = null;
  byId('tip').hidden = true;
  view.cursor.setAttribute('width', 0);
};
chart.ondblclick = byId('reset').onclick = () => zoom(WHOLE);

describe();
draw();
new ResizeObserver(draw).observe(byId('plot'));
