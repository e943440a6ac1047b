// Keeps the page up to date, and says so loudly when the server is not serving.

const POLL_MS = 2000;
const PATIENCE_MS = 4000; // a stopped process accepts a connection and never responds
const SLOW_STEP_S = 5;
const FAILING_SHARE = 0.05; // of the last minute's requests; fewer show only in their headline
const SHOWS_DOCS = /\/docs\/?$/.test(location.pathname); // this page stands in for /docs while that needs the key
const PROBLEMS = {
  loading: "The model is loading.",
  restarting: "The engine is down, and restarting. Open streams will carry on.",
  draining: "The server is draining. It finishes open requests and takes no more.",
};

function showState(state, problem = "") {
  const recovered = state === "live" && byId("status").textContent in { ...PROBLEMS, offline: "" };
  if (recovered) byId("error").replaceChildren();
  byId("status").textContent = state;
  byId("status").className = problem ? "trouble" : "";
  byId("banner").textContent = problem;
  byId("banner").hidden = !problem;
  document.body.classList.toggle("stale", state === "offline");
  document.title = problem ? `${state} · draftwood` : "draftwood";
}

function showLock(locked) {
  byId("unlock").hidden = !locked;
  byId("docs").hidden = locked || !SHOWS_DOCS;
  document.querySelector("main").hidden = locked || SHOWS_DOCS;
}

function ago(seconds) {
  const [size, unit] = [[3600, "h"], [60, "min"], [1, "s"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

// Commands that have not changed keep their elements, or each refresh would undo the selection of one.
function showAdvice(advice) {
  const card = byId("advice");
  card.hidden = !advice;
  if (!advice) return;
  const shown = [...card.querySelectorAll("pre")].map((command) => command.textContent);
  if (shown.join("\n") !== advice.commands.join("\n")) {
    card.replaceChildren(html("p", {}), ...advice.commands.map((command) => html("pre", {}, command)));
  }
  card.firstChild.textContent = advice.text;
}

function show(data) {
  const { state, silent_s, events } = data;
  const { total, lost, reasons } = countOutcomes(data.outcomes);
  if (state in PROBLEMS) showState(state, PROBLEMS[state]);
  else if (silent_s >= SLOW_STEP_S) showState("stalled", `The engine has finished no step for ${Math.floor(silent_s)} s.`);
  else if (lost > FAILING_SHARE * total) showState("failing", `Of ${total} requests in the last ${data.recent_s} s: ${reasons}.`);
  else showState("live");
  byId("events").replaceChildren(...events.map(({ ago_s, text }) => html("li", {}, `${ago(ago_s)}: ${text}`)));
  byId("events").hidden = !events.length;
  showAdvice(data.advice);
  drawDashboard(data);
  drawLearning(data.learning);
}

async function showDocs() {
  const text = await (await call("docs")).text();
  // Only the article is parsed, since this page's policy forbids the other's style.
  const page = new DOMParser().parseFromString(text.slice(text.indexOf("<article>")), "text/html");
  const file = URL.createObjectURL(await (await call("openapi.json")).blob()); // following the link would send no key
  Object.assign(page.getElementById("openapi"), { href: file, download: "openapi.json" });
  byId("docs").replaceChildren(...page.body.firstChild.childNodes);
  byId(location.hash.slice(1))?.scrollIntoView();
}

const readCurves = async (key) => (await call("dashboard/curves", { signal: AbortSignal.timeout(PATIENCE_MS) }, key)).json();

async function refresh() {
  try {
    show(await readCurves());
    showLock(false);
    if (SHOWS_DOCS && !byId("docs").hasChildNodes()) await showDocs();
  } catch (error) {
    if (error instanceof Locked) {
      showLock(true);
      showState("locked");
    } else showState("offline", `${explain(error)} The figures on this page are old.`);
  }
}

async function poll() {
  if (!document.hidden && byId("unlock").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

byId("unlock").oninput = () => byId("key-error").replaceChildren();
byId("unlock").onsubmit = async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  try {
    await readCurves(key);
  } catch (error) {
    byId("key-error").textContent = explain(error);
    return byId("key").select();
  }
  sessionStorage.setItem("key", key);
  byId("unlock").reset();
  byId("key-error").replaceChildren();
  await refresh();
};

for (const link of document.querySelectorAll("nav a")) link.href = ROOT + link.getAttribute("href");
poll();
