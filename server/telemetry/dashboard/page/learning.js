// What `--learn` is doing, and each version that it has made.

const LEARNING_STATES = {
  collecting: "Collecting requests",
  training: "Training",
  paused: "Paused while requests run",
  failed: "Failed, and waiting to try again",
};
const VERSION_HEADINGS = ["Version", "Made", "Requests trained on", "Tokens per step, held out", "Gain"];

function drawLearning(learning) {
  byId("learning").hidden = !learning;
  if (!learning) return;
  const { state, version, requests, versions } = learning;
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const rows = [...versions].reverse().map((each) =>
    row("td", [
      each.version === version ? `${each.version} (serving)` : each.version,
      new Date(1000 * each.made_at).toLocaleString(),
      each.requests,
      `${each.before.toFixed(2)} → ${each.after.toFixed(2)}`,
      `${each.gain.toFixed(2)}×`,
    ]),
  );
  byId("learning").replaceChildren(
    html("h2", {}, "Learning", html("small", {}, `${LEARNING_STATES[state]} · ${requests} requests kept`)),
    rows.length ? html("table", {}, row("th", VERSION_HEADINGS), ...rows) : html("p", { class: "note" }, "No version yet."),
  );
}
