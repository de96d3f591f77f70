// Calls to the HTTP API, at whichever server answers.

// A server gives up on a failover after ten seconds.
const PATIENCE = 15_000;

let here = new URL(".", location.href).href.replace(/\/$/, "");
let others = [];

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => sessionStorage.setItem("token", text.trim()),
  forget: () => sessionStorage.removeItem("token"),
};

// Through a tunnel or a proxy, the servers' own URLs may lead elsewhere, and must not get the token.
export function learnServers(servers) {
  const urls = servers.map((server) => server.url).filter(Boolean);
  if (urls.includes(here)) others = urls.filter((url) => url !== here);
}

export const get = (path) => call(path, { method: "GET" }, {});

// With one key for every try, a write happens once.
export function post(path, body) {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return call(path, { method: "POST", body: JSON.stringify(body) }, { "Idempotency-Key": key });
}

async function call(path, request, headers) {
  headers.Authorization = `Bearer ${encodeURI(token.get())}`;
  for (const server of [here, ...others]) {
    let response, text;
    try {
      response = await fetch(`${server}/v1/${path}`, { ...request, headers, signal: AbortSignal.timeout(PATIENCE) });
      text = await response.text();
    } catch {
      continue;
    }
    if (server !== here) [here, others] = [server, others.filter((url) => url !== server)];
    const answer = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
    if (response.ok) return answer;
    throw Object.assign(new Error(answer?.detail ?? `the server answered ${response.status}`), { status: response.status });
  }
  throw new Error("no server answers");
}
