
// Names come from the model, so they reach the page only as text nodes.
const { report, graphs } = JSON.parse(document.getElementById("data").textContent);
const MAX_BOXES = 600;
const MAX_FOLDED = 4;
const MAX_LISTED = 200;
const SERVICE = /^(save|init|gradients?|report_uninitialized_\w+|StatefulPartitionedCall_|NoOp)[_\d]*$/;
const view = { graph: graphs[0], scope: [], chosen: null, zoom: null };
const graphsByName = new Map(graphs.map((graph) => [graph.name, graph]));
const unsupported = new Set(report.unsupported.map((entry) => entry.op));
const byId = (id) => document.getElementById(id);

for (const graph of graphs) {
  graph.byName = new Map(graph.nodes.map((node) => [node.name, node]));
  for (const node of graph.nodes) Object.assign(node, { graph, path: node.name.split("/"), users: [] });
  for (const node of graph.nodes) {
    for (const at of [...node.inputs, ...node.controls]) graph.nodes[at].users.push(node);
  }
}

function make(tag, attributes = {}, ...children) {
  const isDrawn = ["svg", "g", "rect", "text", "path", "marker", "title"].includes(tag);
  const element = document.createElementNS(`http://www.w3.org/${isDrawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

const counted = (nodes) => `${nodes} ${nodes === 1 ? "node" : "nodes"}`;
const link = (text, onclick) => make("button", { class: "link", onclick }, text);
const item = (head, note = "") => make("li", {}, head, make("small", {}, note));

function section(title, values, toItem, isOpen = true) {
  if (!values.length) return "";
  const list = make("ul", {}, ...values.slice(0, MAX_LISTED).map(toItem));
  if (values.length > MAX_LISTED) list.append(item(`and ${values.length - MAX_LISTED} more`));
  return make("details", isOpen ? { open: "" } : {}, make("summary", {}, `${title} (${values.length})`), list);
}

// `NODE`, `NODE:0` or `FUNCTION/NODE`.
function findNode(name) {
  const [first, ...rest] = name.split("/");
  return graphs[0].byName.get(name.replace(/:\d+$/, "")) ?? graphsByName.get(first)?.byName.get(rest.join("/"));
}

function nodeLink(node, text = node.name) {
  return node ? link(text, () => show(node.graph, node.path.slice(0, -1), node)) : text;
}

const named = (name, text = name) => nodeLink(findNode(name), text);

function showSummary() {
  const shape = (dims) => (dims ? `[${dims.map((size) => size ?? "?")}]` : "of unknown shape");
  const value = (role) => (it) => item(named(it.tensor ?? it.name, it.name), `${role}${it.dtype} ${shape(it.shape)}`);
  const signature = ([name, { inputs, outputs }]) => {
    const rows = [...inputs.map(value("input: ")), ...outputs.map(value("output: "))];
    return section(`Signature ${name}`, rows, (row) => row);
  };
  const signatures = Object.entries(report.signatures).map(signature);
  const likely = [
    section("Likely inputs", report.inputs, value("")),
    section("Likely outputs", report.outputs, value("")),
  ];
  const queue = (it) => `${it.op} of ${it.dtypes.join(", ")}; capacity ${it.capacity ?? "unbounded"}`;
  const need = (it) => `${counted(it.nodes.length)}, ${it.needed ? "needed" : "not needed for the outputs"}`;
  document.title = `${report.file} - Flowstone`;
  byId("summary").append(
    make("h1", {}, report.kind),
    make("small", {}, `${report.file}: ${counted(report.nodes)}`),
    ...(signatures.length ? signatures : likely),
    section("Unsupported ops", report.unsupported, (it) => item(named(it.nodes[0], it.op), need(it))),
    section("Queues", report.queues, (it) => item(named(it.name), queue(it))),
    section("Loops", report.loops, (name) => item(named(name))),
    section("Train ops", report.train_ops, (name) => item(named(name))),
    section("Example features", Object.entries(report.features), ([key, type]) => item(key, type), false),
    section("Variables", report.variables, value(""), false),
    section("Functions", graphs.slice(1), (it) => item(link(it.name, () => show(it))), false),
  );
}

function showDetails(node) {
  const nodes = (positions) => positions.map((at) => node.graph.nodes[at]);
  const other = (it) => item(nodeLink(it), it.op);
  if (!node) {
    const help = "Click a scope to open it, or a node for its details.";
    const colours = "Blue: scope. Green: input or output. Yellow: variable, queue or loop. Red: unsupported.";
    return byId("details").replaceChildren(make("p", {}, help), make("small", {}, colours));
  }
  byId("details").replaceChildren(
    make("h1", {}, node.name),
    make("small", {}, node.op),
    section("Calls", node.calls, (name) => item(link(name, () => show(graphsByName.get(name))))),
    section("Outputs", node.outputs, (type, at) => item(`:${at}  ${type}`)),
    section("Inputs", nodes(node.inputs), other),
    section("Runs after", nodes(node.controls), other),
    section("Used by", [...new Set(node.users)], other),
    section("Attributes", Object.entries(node.attrs), ([name, value]) => item(name, value)),
  );
}

// One box for each name directly in the view's scope, and the edges between them. A node shares
// its box with the scope of its name, which often holds just its constants.
function collapse({ graph, scope, chosen }) {
  const byName = new Map();
  const boxOf = graph.nodes.map((node) => {
    if (scope.some((part, at) => node.path[at] !== part)) return null;
    const name = node.path[scope.length];
    if (!byName.has(name)) byName.set(name, { label: name ?? scope.at(-1), nodes: [], edges: new Map() });
    const box = byName.get(name);
    box.nodes.push(node);
    if (node.path.length <= scope.length + 1) box.own = node;
    box.isScope = !box.own || box.nodes.length > MAX_FOLDED;
    return box;
  });
  const all = [...byName.values()];
  const first = Math.max(0, all.findIndex((box) => box.own === chosen) - MAX_BOXES / 2);
  const boxes = new Set(all.length > MAX_BOXES ? all.slice(first, first + MAX_BOXES) : all);
  graph.nodes.forEach((node, position) => {
    const to = boxOf[position];
    for (const [sources, isControl] of [[node.controls, true], [node.inputs, false]]) {
      for (const from of sources.map((at) => boxOf[at])) {
        if (from === to || !boxes.has(from) || !boxes.has(to)) continue;
        const isMinor = [from, to].some((box) => SERVICE.test(box.label));
        to.edges.set(from, { from, to, isMinor, isControl: isControl && to.edges.get(from)?.isControl !== false });
      }
    }
  });
  return { boxes: [...boxes], edges: [...boxes].flatMap((box) => [...box.edges.values()]), total: all.length };
}

const ends = [report, ...Object.values(report.signatures)].flatMap((it) => [...it.inputs, ...it.outputs]);
const endNodes = new Set(ends.map((it) => findNode(it.tensor)).filter(Boolean));
const stateNodes = new Set([...[...report.variables, ...report.queues].map((it) => it.name), ...report.loops].map(findNode).filter(Boolean));

function drawBox(box, edges) {
  const node = box.own ?? box.nodes[0];
  const classes = {
    box: true,
    scope: box.isScope,
    end: endNodes.has(box.own),
    state: stateNodes.has(box.own),
    bad: box.nodes.some((it) => unsupported.has(it.op)),
    chosen: box.own === view.chosen,
  };
  const short = (text, letters) => (text.length > letters ? `${text.slice(0, letters - 1)}…` : text);
  const own = edges.filter(({ from, to }) => from === box || to === box);
  const light = (isLit) => own.forEach((edge) => edge.element.classList.toggle("lit", isLit));
  const open = () => (box.isScope ? show(view.graph, node.path.slice(0, view.scope.length + 1)) : show(view.graph, view.scope, node));
  if (classes.chosen) light(true);
  return make(
    "g",
    {
      class: Object.keys(classes).filter((name) => classes[name]).join(" "),
      transform: `translate(${box.x},${box.y})`,
      role: "button",
      tabindex: 0,
      onclick: open,
      onkeydown: (event) => event.key === "Enter" && open(),
      onmouseenter: () => light(true),
      onmouseleave: () => light(classes.chosen),
    },
    make("title", {}, box.label),
    make("rect", { x: -BOX.width / 2, width: BOX.width, height: BOX.height, rx: box.isScope ? 3 : 14 }),
    make("text", { y: 16 }, short(box.label, 20) + (box.isScope ? "/" : "")),
    make("text", { y: 30 }, box.isScope ? counted(box.nodes.length) : short(node.op, 26)),
  );
}

function show(graph, scope = [], chosen = null) {
  const canvas = byId("canvas");
  const hasMoved = graph !== view.graph || scope.join("/") !== view.scope.join("/");
  Object.assign(view, { graph, scope, chosen, zoom: hasMoved ? null : view.zoom });
  const { boxes, edges, total } = collapse(view);
  const { width, height } = layOut(boxes, edges.filter((edge) => !edge.isMinor));
  view.zoom ??= Math.max(0.6, Math.min(1, (canvas.clientWidth - 20) / width));
  for (const edge of edges) {
    const classes = `edge${edge.isControl ? " control" : ""}${edge.isMinor ? " minor" : ""}`;
    edge.element = make("path", { class: classes, d: route(edge), "marker-end": "url(#arrow)" });
  }
  const tip = { id: "arrow", refX: 7, refY: 3.5, markerWidth: 7, markerHeight: 7, orient: "auto", markerUnits: "userSpaceOnUse" };
  const size = { viewBox: `0 0 ${width} ${height}`, width: width * view.zoom, height: height * view.zoom };
  const drawing = make("svg", size, make("marker", tip, make("path", { d: "M0,0 L7,3.5 L0,7 z" })));
  for (const edge of edges) drawing.append(edge.element);
  drawing.append(...boxes.map((box) => drawBox(box, edges)));
  canvas.replaceChildren(drawing);
  if (hasMoved) canvas.scrollTo((drawing.clientWidth - canvas.clientWidth) / 2, 0);
  const place = hasMoved ? "center" : "nearest";
  canvas.querySelector(".chosen")?.scrollIntoView({ block: place, inline: place });
  const trail = [link("graph", () => show(graphs[0]))];
  if (graph.name) trail.push(" › ", link(`function ${graph.name}`, () => show(graph)));
  scope.forEach((part, at) => trail.push(" / ", link(part, () => show(graph, scope.slice(0, at + 1)))));
  byId("trail").replaceChildren(...trail);
  byId("notice").textContent = total > boxes.length ? `${boxes.length} of ${total} are drawn. Search to move among them.` : "";
  showDetails(chosen);
}

function search(text) {
  if (!text) return showDetails(view.chosen);
  const fits = (node) => [node.name, node.op].some((it) => it.toLowerCase().includes(text.toLowerCase()));
  const found = graphs.flatMap((graph) => graph.nodes.filter(fits));
  const row = (node) => item(nodeLink(node), node.graph.name ? `${node.op}, in ${node.graph.name}` : node.op);
  byId("details").replaceChildren(section("Matches", found, row) || "No node or op matches.");
}

function zoom(factor) {
  view.zoom = Math.min(2, Math.max(0.1, view.zoom * factor));
  show(view.graph, view.scope, view.chosen);
}

byId("search").oninput = (event) => search(event.target.value);
byId("smaller").onclick = () => zoom(0.8);
byId("larger").onclick = () => zoom(1.25);
showSummary();
show(graphs[0]);
