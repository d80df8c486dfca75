// Keeps the page's WebSocket open, and says so when it is not.

const LOGGED_OUT = 4401;
const SILENCE_MS = 10_000; // the server beats every 2 s, and a pulled cable closes nothing
const LONGEST_PAUSE_MS = 4000;

function show(state, text) {
  const badge = document.getElementById("connection");
  badge.className = `state ${state}`;
  badge.textContent = text;
  document.getElementById("disconnected").hidden = state === "live";
}

// A browser is not told why a socket was refused, so ask for the page: it redirects once the login is gone.
async function isLoggedOut() {
  try {
    const options = { method: "HEAD", redirect: "manual", signal: AbortSignal.timeout(LONGEST_PAUSE_MS) };
    return (await fetch(location.href, options)).type === "opaqueredirect";
  } catch {
    return false;
  }
}

// Returns `send(message)`, which does nothing while disconnected.
export function connect(onMessage, onOpen) {
  let socket;
  let watchdog;
  let failures = 0;

  function expectBeat() {
    clearTimeout(watchdog);
    watchdog = setTimeout(retry, SILENCE_MS);
  }

  function open() {
    socket = new WebSocket(`${location.origin.replace("http", "ws")}${location.pathname}${location.search}`);
    const began = performance.now();
    socket.onopen = () => {
      show("live", "Live");
      onOpen();
    };
    socket.onmessage = (event) => {
      // A socket that fails right after opening must not be retried at full speed.
      if (performance.now() - began > LONGEST_PAUSE_MS) failures = 0;
      expectBeat();
      const message = JSON.parse(event.data);
      if (message.part) onMessage(message);
    };
    socket.onclose = (event) => (event.code === LOGGED_OUT ? location.reload() : retry());
    expectBeat();
  }

  async function retry() {
    clearTimeout(watchdog);
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    show("disconnected", "Disconnected");
    if (await isLoggedOut()) location.reload();
    else setTimeout(open, Math.min(200 * 2 ** failures++, LONGEST_PAUSE_MS));
  }

  open();
  return (message) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(message));
}
