// Replaces the figures now and then. The controls, and what is typed in them, stay as they are.
const PAUSE_MS = 30000;
const PATIENCE_MS = 610000;

async function refresh() {
  const began = performance.now();
  if (!document.hidden) {
    let fresh = null;
    try {
      // location.href may hold a login, which fetch refuses.
      const address = location.origin + location.pathname + location.search;
      const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
      fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
    } catch {
      // The notice below says so.
    }
    if (fresh) document.querySelector("main").replaceWith(fresh);
    document.getElementById("stale").hidden = Boolean(fresh);
  }
  // An open tab keeps the collector's worker busy for a tenth of the time at most.
  setTimeout(refresh, Math.max(PAUSE_MS, 9 * (performance.now() - began)));
}

setTimeout(refresh, PAUSE_MS);
