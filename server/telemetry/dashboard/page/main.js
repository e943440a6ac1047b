// Talks to the server. Paths are relative, so the page also works under a proxy's prefix.

const POLL_MS = 2000;
const ROOT = location.pathname.replace(/dashboard\/?$/, "");
let steps = []; // of the answer on show: {tree, tokens, spans}
let chosen = 0;
let running = null; // the AbortController of the answer being written

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(ROOT + path, { ...options, headers });
  const locked = response.status === 401;
  byId("unlock").hidden = !locked;
  document.querySelector("main").hidden = locked;
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(locked && !key ? "locked" : (body.error?.message ?? `HTTP ${response.status}`));
}

async function refresh() {
  try {
    drawDashboard(await (await call("dashboard/curves")).json());
    byId("status").textContent = "live";
  } catch (error) {
    byId("status").textContent = error instanceof TypeError ? "the server is not answering" : error.message;
  }
}

async function poll() {
  if (!document.hidden && byId("unlock").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}

function choose(index) {
  if (!steps[index]) return;
  steps[chosen]?.spans.forEach((span) => span.classList.remove("chosen"));
  const step = steps[(chosen = index)];
  step.spans.forEach((span) => span.classList.add("chosen"));
  const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
  const sizes = `${count(step.tree.length, "row")} verified, ${count(step.tokens.length, "token")} gained`;
  byId("tree-title").textContent = `Step ${index + 1} of ${steps.length}: ${sizes}`;
  drawTree(step);
}

function addToken(token) {
  if (token.tree || !steps.length) {
    const root = { text: "prompt", parent: -1, source: "target" };
    steps.push({ tree: token.tree?.length ? token.tree : [root], tokens: [], spans: [] });
  }
  const index = steps.length - 1;
  const span = html("span", { class: token.source, title: token.source }, token.text);
  span.onclick = () => choose(index);
  steps[index].tokens.push(token);
  steps[index].spans.push(span);
  byId("answer").append(span);
}

function summarise() {
  const sources = steps.flatMap((step) => step.tokens.map((token) => token.source));
  const shares = [...new Set(sources)].sort().map((source) => {
    const share = Math.round((100 * sources.filter((each) => each === source).length) / sources.length);
    return html("span", { class: source }, `${source} ${share}%`);
  });
  byId("shares").replaceChildren(...shares, html("span", {}, `${sources.length} tokens in ${steps.length} steps`));
  const leaves = ({ tree }) => tree.length + 1 - new Set(tree.map((node) => node.parent)).size;
  const interest = steps.map((step) => step.tokens.length * leaves(step)); // a long path through a bushy tree
  choose(interest.indexOf(Math.max(...interest)));
}

async function generate() {
  const text = byId("prompt").value;
  const body = JSON.stringify({
    ...(byId("chat").checked ? { messages: [{ role: "user", content: text }] } : { prompt: text }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    trace: true,
  });
  for await (const line of jsonLines(await call("generate", { method: "POST", body, signal: running.signal }))) {
    if (line.error) throw new Error(line.error.message);
    if (line.source) addToken(line);
    else byId("answer").append(line.text ?? "");
  }
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  [running, steps] = [new AbortController(), []];
  for (const id of ["answer", "error", "shares", "tree"]) byId(id).replaceChildren();
  byId("send").textContent = "Stop";
  await generate().catch((error) => (byId("error").textContent = error.name === "AbortError" ? "" : error.message));
  running = null;
  byId("send").textContent = "Generate";
  if (steps.length) summarise();
};

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  refresh();
};

byId("earlier").onclick = () => choose(chosen - 1);
byId("later").onclick = () => choose(chosen + 1);
poll();
