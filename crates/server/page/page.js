// Sandboxes and their histories. All that comes from the server goes through `h`, which sets it as text.

const POLL = 2000;
const MAX_NODES = 500;
const MAX_FILES = 300;
const MAX_TEXT = 200_000;
const [ROW, LANE] = [46, 16];

const $ = (id) => document.getElementById(id);
/** The sandbox and the node that the address names. */
const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const link = (to) => `#${new URLSearchParams(to)}`;
const count = (n, thing) => `${n} ${thing}${n === 1 ? "" : "s"}`;
const short = (id) => id.slice(0, 12);
const note = (text) => h("p.faint", text);

/** Shows controls, and the characters that reorder text, as escapes. */
const visible = (text) =>
  text
    .replaceAll("\r\n", "\n")
    .replace(/[\0-\x08\x0b-\x1f\x7f-\x9f]/g, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`)
    .replace(/[\u202a-\u202e\u2066-\u2069]/g, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`);

/** An element from `tag.class.class`, and its attributes and children in any order. */
function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const space = ["svg", "path", "circle"].includes(tag) ? "2000/svg" : "1999/xhtml";
  const element = document.createElementNS(`http://www.w3.org/${space}`, tag);
  element.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat().filter(Boolean)) {
    if (typeof part === "string") element.append(visible(part));
    else if (part instanceof Node) element.append(part);
    else for (const [name, value] of Object.entries(part)) element.setAttribute(name, value);
  }
  return element;
}

const drawn = new Map();
/** Redraws only what has changed, so that focus and selection survive a poll. */
function draw(id, state, children) {
  const key = JSON.stringify(state);
  if (drawn.get(id) !== key) $(id).replaceChildren(...[children()].flat().filter(Boolean));
  drawn.set(id, key);
}

function say(text, kind = "") {
  $("status").textContent = visible(text);
  $("status").className = kind;
}

async function call(operation, args) {
  const headers = { authorization: `Bearer ${sessionStorage.token}`, "content-type": "application/json" };
  const response = await fetch(`v1/${operation}`, { method: "POST", headers, body: JSON.stringify(args) });
  if (response.status === 401) delete sessionStorage.token;
  const { data, events = [], error } = await response.json();
  if (error) throw new Error([error.message, error.hint].filter(Boolean).join("\n"));
  return { ...data, events };
}

function title({ command, message, kind }) {
  if (!command) return message ?? kind;
  if (/(^|\/)(ba)?sh$/.test(command[0]) && /^(-\w+ )*-\w*c$/.test(command.slice(1, -1).join(" "))) return command.at(-1);
  return command.map((word) => (/^[\w./:=@%+,-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}

function outcome(node) {
  if (node.timed_out) return h("span.bad", "timed out");
  if (node.exit_code == null) return node.kind;
  return h(node.exit_code ? "span.bad" : "span", `exit ${node.exit_code}`);
}

/** One picture for each node, newest first. A lane waits for the node that its line leads to. */
function graph(nodes, head) {
  const [lanes, known] = [[], new Set(nodes.map((node) => node.id))];
  const free = (from = 0) => {
    while (lanes[from]) from++;
    return from;
  };
  const x = (lane) => LANE / 2 + lane * LANE;
  const line = (from, to, top, bottom, colour) => {
    const middle = (top + bottom) / 2;
    const d = `M${x(from)} ${top}C${x(from)} ${middle} ${x(to)} ${middle} ${x(to)} ${bottom}`;
    return h(`path.lane${colour % 4}`, { d });
  };
  // The first lane is kept for the sandbox's own line.
  let first = known.has(head) ? 1 : 0;
  const rows = nodes.map(({ id, parents, files }) => {
    const own = id === head ? (first = 0) : lanes.includes(id) ? lanes.indexOf(id) : free(first);
    const shapes = lanes.map((it, lane) => it && line(lane, it === id ? own : lane, 0, it === id ? ROW / 2 : ROW, lane));
    lanes.forEach((it, lane) => it === id && (lanes[lane] = null));
    parents.filter((parent) => known.has(parent)).forEach((parent, index) => {
      const lane = index === 0 ? own : free(first);
      lanes[lane] = parent;
      shapes.push(line(own, lane, ROW / 2, ROW, lane));
    });
    lanes[own] ??= null;
    return [...shapes, h(`circle.lane${own % 4}.${files ? "changed" : ""}`, { cx: x(own), cy: ROW / 2, r: 4.5 })];
  });
  return rows.map((shapes) => h("svg", { width: lanes.length * LANE, height: ROW, "aria-hidden": true }, shapes));
}

function timeline(sandbox, nodes, chosen) {
  const [pictures, line] = [graph(nodes, sandbox.head), new Set([sandbox.head])];
  const rows = nodes.map((node, index) => {
    if (line.has(node.id)) node.parents.forEach((parent) => line.add(parent));
    const requests = (node.requests ?? []).reduce((sum, it) => sum + it.count, 0);
    const facts = [node.files && count(node.files, "file"), requests && count(requests, "request")];
    return h(
      `a.row.${line.has(node.id) ? "" : "aside"}`,
      { href: link({ sandbox: sandbox.name, node: node.id }), "aria-current": node.id === chosen },
      pictures[index],
      h("div", h("code", title(node)), h("small", `${short(node.id)} · `, outcome(node), facts.map((it) => it && ` · ${it}`))),
      node.heads.map((name) => h("span.badge.head", name)),
      node.tags.map((name) => h("span.badge.tag", name)),
    );
  });
  return [...rows, nodes.length === MAX_NODES && note(`These are the newest ${MAX_NODES} nodes.`)];
}

async function output({ sandbox, job }) {
  const { events } = await call("logs", { sandbox, sources: ["output"] }).catch(() => ({ events: [] }));
  let room = MAX_TEXT;
  const entries = events.filter((it) => it.job === job).reverse().filter((it) => room > 0 && (room -= it.text.length, true));
  if (!entries.length) return note("It printed nothing, or the sandbox's log no longer has it.");
  return h("pre", room <= 0 && "…\n", entries.reverse().map((it) => h(`span.${it.stream}`, it.text)));
}

function patch(text) {
  const lines = text.slice(Math.max(text.search(/^@@/m), 0)).slice(0, MAX_TEXT).split(/(?<=\n)/);
  const kinds = { "+": "added", "-": "removed", "@": "hunk" };
  return h("pre", lines.map((line) => h(`span.${kinds[line[0]] ?? ""}`, line)), text.length > MAX_TEXT && "…");
}

/** A file's patch is fetched when it is opened, so a node of many files costs no more than a small one. */
async function diff(node) {
  const { changes } = node.parents.length ? await call("diff", { from: node.id }) : { changes: [] };
  const files = changes.slice(0, MAX_FILES).map((change, index) => {
    const file = h("details", h("summary", h(`span.${change.kind}`, change.kind[0].toUpperCase()), ` ${change.path}`));
    const load = async () => {
      const paths = [change.path_base64 ? { base64: change.path_base64 } : change.path];
      const own = (await call("diff", { from: node.id, paths, patch: true })).changes.find((it) => it.path === change.path);
      return own?.patch ? patch(own.patch) : note("It has no text to compare.");
    };
    file.addEventListener("toggle", async () => file.append(await load().catch((it) => note(it.message))), { once: true });
    file.open = changes.length <= 10 && index < 4;
    return file;
  });
  const more = changes.length > MAX_FILES && note(`And ${changes.length - MAX_FILES} more; see \`marcot diff\`.`);
  return [...files, more, !changes.length && note(node.parents.length ? "No file changed." : "It has no parent.")];
}

function requests({ requests = [] }) {
  const row = ({ verdict, kind, host, port, detail, count }) =>
    h("tr", h(`td.${verdict}`, verdict), [kind, port ? `${host}:${port}` : host, detail, `${count}×`].map((it) => h("td", it)));
  return requests.length ? h("table", requests.map(row)) : note("None.");
}

function details(node) {
  const later = (name, work) => {
    const part = h("div", { id: name });
    work.catch((error) => note(error.message)).then((it) => part.append(...[it].flat().filter(Boolean)));
    return part;
  };
  const took = node.duration != null && (node.duration < 1 ? `${Math.ceil(node.duration * 1000)} ms` : `${node.duration.toFixed(1)} s`);
  const facts = [took, `in ${node.sandbox}`, new Date(node.created).toLocaleString(), node.machine && "holds processes"];
  return [
    h("h3", node.command ? "Command" : node.kind),
    h("pre", { id: "command" }, title(node)),
    h("p.faint", outcome(node), facts.map((it) => it && ` · ${it}`)),
    ...(node.job ? [h("h3", "Output"), later("output", output(node))] : []),
    h("h3", "Changes"),
    later("changes", diff(node)),
    h("h3", "Network requests"),
    h("div", { id: "requests" }, requests(node)),
  ];
}

/** What the buttons act on. */
let shown = {};
let [turn, acting] = [0, false];

async function refresh() {
  [$("login").hidden, $("main").hidden] = [Boolean(sessionStorage.token), !sessionStorage.token];
  if (!sessionStorage.token) return;
  const [wanted, own] = [place(), ++turn];
  const { sandboxes } = await call("ls", { all: true });
  const sandbox = sandboxes.find((it) => it.name === wanted.sandbox) ?? sandboxes[0];
  const { nodes = [] } = sandbox ? await call("log", { reference: sandbox.name, all: true, limit: MAX_NODES }) : {};
  if (own !== turn) return;
  const node = nodes.find((it) => it.id === wanted.node) ?? nodes.find((it) => it.id === sandbox.head);
  shown = { sandbox, node };
  const row = ({ name, state, backend, image }) =>
    h(
      "a.row",
      { href: link({ sandbox: name }), title: image, "aria-current": name === sandbox.name },
      h(`span.dot.${state}`),
      h("div", h("span", name), h("small", `${state} · ${backend}`)),
    );
  const listed = sandboxes.map(({ name, state }) => [name, state]);
  draw("sandboxes", [listed, sandbox?.name], () => (sandbox ? sandboxes.map(row) : note("No sandboxes yet.")));
  draw("history", [sandbox?.name, nodes, node?.id], () => sandbox && timeline(sandbox, nodes, node?.id));
  draw("details", [node?.id], () => node && details(node));
  $("name").textContent = sandbox?.name ?? "";
  $("node").textContent = node ? short(node.id) : "";
  $("undo").disabled = $("redo").disabled = acting || !sandbox;
  $("fork").disabled = acting || !node;
}

let unreachable = false;
async function update() {
  try {
    await refresh();
    if (unreachable) say("");
    unreachable = false;
  } catch (error) {
    unreachable = true;
    say(error.message, "error");
    if (!sessionStorage.token) await refresh();
  }
}

function action(id, work) {
  $(id).addEventListener("click", async () => {
    acting = $("undo").disabled = $("redo").disabled = $("fork").disabled = true;
    say("Working…");
    await work(shown).then(say, (error) => say(error.message, "error"));
    acting = false;
    await update();
  });
}

for (const [move, done] of [["undo", "Took back"], ["redo", "Brought back"]]) {
  action(move, async ({ sandbox }) => {
    // It fails if the head is no longer the one on the screen.
    const { passed } = await call(move, { sandbox: sandbox.name, guard: { if_head: sandbox.head } });
    location.hash = link({ sandbox: sandbox.name });
    return `${done}: ${passed.map(title).join("; ").slice(0, 300)}`;
  });
}

action("fork", async ({ sandbox, node }) => {
  const reference = node.id === sandbox.head ? sandbox.name : node.id;
  const [{ name }] = (await call("fork", { reference })).sandboxes;
  location.hash = link({ sandbox: name });
  return `Forked ${short(node.id)} as ${name}`;
});

$("status").addEventListener("click", () => say(""));
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  $("token").value = "";
  update();
});

function arrive() {
  const { token, ...rest } = place();
  if (token) {
    sessionStorage.token = token;
    history.replaceState(null, "", link(rest));
  }
  return update();
}

addEventListener("hashchange", arrive);
await arrive();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL));
  if (!document.hidden) await update();
}
