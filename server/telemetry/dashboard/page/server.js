// Requests to the server, and its key. Paths are relative, so the page also works under a proxy's prefix.

const ROOT = location.pathname.replace(/\/(dashboard|docs)\/?$/, "").replace(/\/?$/, "/");
const NO_RESPONSE = "The server is not responding.";

class Locked extends Error {}

// A header holds bytes, and fetch refuses any character past U+00FF.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function call(path, options = {}, key = sessionStorage.getItem("key")) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${asHeader(key)}` }) };
  const response = await fetch(ROOT + path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server responded with HTTP ${response.status}.`;
  throw response.status === 401 ? new Locked(message) : new Error(message);
}

const explain = (error) => (error instanceof TypeError || error.name === "TimeoutError" ? NO_RESPONSE : error.message);
