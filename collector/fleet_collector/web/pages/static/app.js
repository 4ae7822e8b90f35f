// Keeps the page fresh, says when it is not, and follows its links and forms in place.
(() => {
  const REFRESH_MS = 20_000, PROBE_MS = 8_000, PATIENCE_MS = 8_000, TYPING_MS = 250;
  const app = () => document.getElementById("app");
  // Credentials in the page's own address would make fetch refuse a relative one.
  const absolute = address => new URL(address, location.origin + location.pathname + location.search);
  const troubles = {probe: "", load: ""};
  let loading = null, due = Date.now() + REFRESH_MS, typing, shown = location.search;

  function report(source, trouble) {
    troubles[source] = trouble;
    const banner = document.getElementById("stale"), cause = troubles.probe || troubles.load;
    const text = cause && cause.replace("{time}", app().dataset.asOf);
    if (banner.textContent !== text) banner.textContent = text;
    banner.hidden = !cause;
  }

  const outOfDate = cause => `${cause} This page is out of date: it shows the fleet as of {time}.`;
  const errorOf = async response => (await response.json().catch(() => ({}))).error ?? `status ${response.status}`;

  // A refresh leaves alone what the reader has changed. After their own step, the server's fields win.
  function show(html, refreshing) {
    const next = new DOMParser().parseFromString(html, "text/html");
    const edited = node => node.form?.hasAttribute("data-edited") && (refreshing || node === document.activeElement && node.type === "search");
    Idiomorph.morph(app(), next.getElementById("app"), {callbacks: {
      beforeNodeMorphed: node => !(node.hasAttribute?.("data-own") || node.matches?.("input:not([type=hidden]), select, textarea") && edited(node)),
      beforeAttributeUpdated: (name, node) => !(name === "open" || name === "data-edited" && (refreshing || node.matches(".search:focus-within"))),
    }});
    document.title = next.title;
    drawCharts();
  }

  async function load(refreshing) {
    loading?.abort();
    const mine = (loading = new AbortController()), began = Date.now();
    const slow = setTimeout(() => report("load", outOfDate("The collector is slow to answer.")), PATIENCE_MS);
    shown = location.search;
    document.body.classList.toggle("loading", !refreshing);
    try {
      const response = await fetch(absolute(""), {signal: mine.signal});
      if (response.status === 401) location.reload(); // the login has ended, so ask for it
      const html = response.headers.get("Content-Type")?.startsWith("text/html") && await response.text();
      if (html && html.includes('id="app"')) {
        show(html, refreshing);
        report("load", "");
      } else report("load", outOfDate(`The collector answered: ${await errorOf(response)}.`));
    } catch (error) {
      if (!mine.signal.aborted) report("load", outOfDate("The collector does not answer."));
    }
    clearTimeout(slow);
    if (loading !== mine) return;
    loading = null;
    document.body.classList.remove("loading");
    // A page that is slow to make is asked for less often.
    due = Date.now() + Math.max(REFRESH_MS, Math.min(10 * (Date.now() - began), 6 * REFRESH_MS));
  }

  async function probe() {
    if (document.hidden) return;
    try {
      const response = await fetch(absolute("readyz"), {signal: AbortSignal.timeout(PATIENCE_MS)});
      const reason = (await response.text()).trim();
      if (response.ok && (troubles.probe || troubles.load)) due = 0;
      report("probe", response.ok ? "" : response.status === 503 && reason.length < 100
        ? `The collector is not taking in samples (${reason}). Figures and alerts may be out of date.`
        : outOfDate("The collector does not answer."));
    } catch {
      report("probe", outOfDate("The collector does not answer."));
    }
    if (!loading && Date.now() >= due) load(true);
  }

  function go(url, replace = false) {
    history[replace || url.href === absolute("").href ? "replaceState" : "pushState"](null, "", url.search || location.pathname);
    return load(false);
  }

  function apply(form, replace) {
    const url = absolute(form.getAttribute("action") ?? "");
    url.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    if (url.pathname === location.pathname) go(url, replace);
    else location.assign(url);
  }

  async function call(form) {
    const {api, method, body} = form.dataset, notice = form.querySelector("[role=alert]");
    const fields = Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
    const json = {headers: {"Content-Type": "application/json"}, body: JSON.stringify({...JSON.parse(body), ...fields})};
    form.dataset.busy = "";
    notice.textContent = await fetch(absolute(api), {method, ...(method !== "DELETE" && json)}).then(
      response => response.ok ? "" : errorOf(response), () => "The collector does not answer.");
    delete form.dataset.busy;
    notice.hidden = !notice.textContent;
    if (!notice.hidden) return;
    form.reset();
    form.closest("details")?.removeAttribute("open");
    await load(false);
    if (document.activeElement === document.body) document.getElementById("main").focus({preventScroll: true});
  }

  const closeMenus = inside => document.querySelectorAll(".menu[open]").forEach(menu => (menu.open = menu.contains(inside)));

  addEventListener("submit", event => {
    const form = event.target;
    if (form.matches(".login")) return;
    event.preventDefault();
    if (!form.dataset.api) {
      form.closest(".menu")?.querySelector("summary").focus();
      closeMenus(null);
      apply(form);
    } else if (!("busy" in form.dataset)) call(form);
  });
  addEventListener("input", ({target}) => {
    target.form?.setAttribute("data-edited", "");
    if (target.type !== "search") return;
    clearTimeout(typing);
    typing = setTimeout(() => apply(target.form, true), TYPING_MS);
  });
  addEventListener("change", ({target}) => {
    if (target.form?.hasAttribute("data-auto") && target.type !== "search") apply(target.form);
  });
  addEventListener("click", event => {
    const link = event.target.closest("a[href]");
    closeMenus(event.target);
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    const url = absolute(link.getAttribute("href"));
    if (link.dataset.download) {
      // A form that is filled in and not yet sent applies too.
      const unsent = document.querySelector("form[data-edited]:not([data-api])");
      if (unsent && unsent.checkValidity()) apply(unsent);
      // The address follows the controls at once, while the page may still be on its way.
      const file = absolute(link.getAttribute("href"));
      file.search = location.search;
      file.searchParams.set("format", link.dataset.download);
      link.href = file;
    } else if (url.origin === location.origin && url.pathname === location.pathname && !url.hash && !link.download) {
      event.preventDefault();
      go(url);
    }
  });
  addEventListener("keydown", ({key, target}) => {
    if (key !== "Escape") return;
    target.closest(".menu")?.querySelector("summary").focus();
    closeMenus(null);
  });
  addEventListener("popstate", () => location.search !== shown && load(false));
  document.addEventListener("visibilitychange", probe);
  setInterval(probe, PROBE_MS);
  document.querySelector(".bar [aria-current]")?.scrollIntoView({block: "nearest", inline: "center"});
  drawCharts();
  probe();
})();
