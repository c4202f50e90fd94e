"use strict";

const BOX = { width: 156, height: 38, gapX: 18, gapY: 34, margin: 24 };
const MAX_COLUMNS = 7;

// The boxes, each after those that it reads from. An edge that closes a cycle is passed over.
function sourcesFirst(boxes) {
  const order = [];
  const seen = new Set();
  for (const root of boxes) {
    const stack = [[root, false]];
    while (stack.length) {
      const [box, isLeaving] = stack.pop();
      if (isLeaving) order.push(box);
      else if (!seen.has(box)) {
        seen.add(box);
        stack.push([box, true]);
        for (const source of box.sources) stack.push([source, false]);
      }
    }
  }
  return order;
}

// Gives each box an `x` and a `y`, with data flowing down, and returns the size of the whole.
function layOut(boxes, edges) {
  for (const box of boxes) Object.assign(box, { sources: [], readers: [], level: 0 });
  for (const { from, to } of edges) {
    to.sources.push(from);
    from.readers.push(to);
  }
  const isJoined = (box) => box.sources.length + box.readers.length > 0;
  const order = sourcesFirst(boxes.filter(isJoined));
  order.forEach((box, position) => (box.position = position));
  const later = (box) => box.readers.filter((reader) => reader.position > box.position);
  for (const box of order) {
    for (const reader of later(box)) reader.level = Math.max(reader.level, box.level + 1);
  }
  // Weights and other side inputs sit just above their first reader.
  for (const box of order.toReversed()) {
    if (later(box).length) box.level = Math.min(...later(box).map((reader) => reader.level)) - 1;
  }
  const levels = [...Map.groupBy(order, (box) => box.level)].sort((a, b) => a[0] - b[0]);
  const rows = [];
  for (const level of [...levels.map(([, level]) => level), boxes.filter((box) => !isJoined(box))]) {
    for (const box of level) {
      const placed = box.sources.filter((source) => source.column !== undefined);
      box.pull = placed.reduce((sum, source) => sum + source.column, 0) / placed.length;
      if (!placed.length) box.pull = MAX_COLUMNS;
    }
    level.sort((a, b) => a.pull - b.pull);
    for (let first = 0; first < level.length; first += MAX_COLUMNS) {
      const row = level.slice(first, first + MAX_COLUMNS);
      row.forEach((box, at) => (box.column = at - (row.length - 1) / 2));
      rows.push(row);
    }
  }
  const columns = Math.max(1, ...rows.map((row) => row.length));
  const width = columns * (BOX.width + BOX.gapX) + BOX.width / 2 + 2 * BOX.margin;
  rows.forEach((row, at) => {
    for (const box of row) {
      box.x = width / 2 + box.column * (BOX.width + BOX.gapX);
      box.y = BOX.margin + at * (BOX.height + BOX.gapY);
    }
  });
  return { width, height: rows.length * (BOX.height + BOX.gapY) + 2 * BOX.margin };
}

// An SVG path between two boxes. One that skips rows bows out, to stay clear of a straight chain.
function route({ from, to }) {
  const [top, bottom] = [from.y + BOX.height, to.y];
  const isDirect = bottom > top && bottom - top <= BOX.gapY;
  const bow = isDirect || from.x !== to.x ? 0 : (bottom > top ? 0.9 : -0.9) * BOX.width;
  const reach = Math.min(Math.abs(bottom - top) / 2, 2 * BOX.gapY);
  const bends = `${from.x + bow},${top + reach} ${to.x + bow},${bottom - reach}`;
  return `M${from.x},${top} C${bends} ${to.x},${bottom}`;
}
