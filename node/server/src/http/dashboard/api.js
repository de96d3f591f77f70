// Calls to the HTTP API, at whichever server answers.

// How long to wait for one server's answer, in milliseconds. It exceeds the ten seconds for which a server
// waits for a new leader.
const TIMEOUT_MS = 15_000;

// The URL of the server that is being asked, and the URLs of the servers to try if it fails.
let current = new URL(".", location.href).href.replace(/\/$/, "");
let others = [];

// The user's API token, which is kept only for this browser tab.
export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => sessionStorage.setItem("token", text.trim()),
  forget: () => sessionStorage.removeItem("token"),
};

// Remembers the other servers' URLs, but only if this page was reached at a URL that the cluster itself
// lists. Behind a tunnel or a proxy, the listed URLs may lead to other hosts, which must not get the token.
export function learnServers(servers) {
  const urls = servers.map((server) => server.url).filter(Boolean);
  if (urls.includes(current)) others = urls.filter((url) => url !== current);
}

export const get = (path) => call(path, { method: "GET" }, {});

// Sends a write. Every try has the same idempotency key, so the write happens at most once.
export function post(path, body) {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return call(path, { method: "POST", body: JSON.stringify(body) }, { "Idempotency-Key": key });
}

// Tries each server in turn, and stays with the first that answers. An error from the API has its HTTP
// `status`.
async function call(path, request, headers) {
  headers.Authorization = `Bearer ${encodeURI(token.get())}`;
  for (const server of [current, ...others]) {
    let response;
    let text;
    try {
      response = await fetch(`${server}/v1/${path}`, { ...request, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
      text = await response.text();
    } catch {
      continue;
    }
    if (server !== current) {
      current = server;
      others = others.filter((url) => url !== server);
    }
    const answer = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
    if (response.ok) return answer;
    throw Object.assign(new Error(answer?.detail ?? `the server answered ${response.status}`), { status: response.status });
  }
  throw new Error("no server answers");
}
