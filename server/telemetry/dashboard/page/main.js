// Keeps the page up to date, and says so loudly when the server is not serving.

const POLL_MS = 2000;
const PATIENCE_MS = 4000; // a stopped process accepts a connection and never responds
const SLOW_STEP_S = 5;
const SHOWS_DOCS = /\/docs\/?$/.test(location.pathname); // this page stands in for /docs while that needs the key
const PROBLEMS = {
  loading: "The model is loading.",
  restarting: "The engine is down, and restarting. Open streams will carry on.",
  draining: "The server is draining. It finishes open requests and takes no more.",
};

function showState(state, problem = "") {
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

function show(data) {
  const { state, silent_s, events } = data;
  if (state in PROBLEMS) showState(state, PROBLEMS[state]);
  else if (silent_s < SLOW_STEP_S) showState("live");
  else showState("stalled", `The engine has finished no step for ${Math.floor(silent_s)} s.`);
  byId("events").replaceChildren(...events.map(({ ago_s, text }) => html("li", {}, `${ago(ago_s)}: ${text}`)));
  byId("events").hidden = !events.length;
  drawDashboard(data);
  drawLearning(data.learning);
}

async function showDocs() {
  const page = new DOMParser().parseFromString(await (await call("docs")).text(), "text/html");
  byId("docs").replaceChildren(...page.body.childNodes);
  const link = byId("docs").querySelector('a[href="openapi.json"]'); // following it would send no key
  Object.assign(link, { href: URL.createObjectURL(await (await call("openapi.json")).blob()), download: "openapi.json" });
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
