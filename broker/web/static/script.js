// Every page works without this script. It adds live updates, drafts and reports of delivery.

const LEAST_POLL_MS = 500;
const RETRY_MS = 3000;
const { base, csrf, signedOut } = document.body.dataset;
const byId = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const next = (target, event) => new Promise((resolve) => target.addEventListener(event, resolve, { once: true }));

// A browser may refuse storage, and the page must go on without it.
function stored(key, value) {
  try {
    if (value === undefined) return localStorage.getItem(key);
    value ? localStorage.setItem(key, value) : localStorage.removeItem(key);
  } catch {}
  return null;
}

// On loopback a session lives under a secret path. Storage, unlike a cookie, belongs to this port alone,
// so it can lead a bookmark back there.
function findSession() {
  const known = stored("base");
  if (base) stored("base", base);
  else if (signedOut && signedOut === known) stored("base", "");
  else if (signedOut !== undefined && known && !location.pathname.startsWith("/sign-in")) {
    location.replace(known + location.pathname.slice(signedOut.length) + location.search);
  }
}

function announce(text) {
  const announcer = byId("announcer");
  announcer.append(Object.assign(document.createElement("p"), { textContent: text }));
  if (announcer.children.length > 50) announcer.firstChild.remove();
}

async function post(url, fields) {
  const body = new URLSearchParams(fields);
  const reply = await fetch(url, { method: "POST", body, headers: { accept: "application/json" } });
  const answer = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(answer.error.message), { refused: true });
  return answer;
}

// Delivery is reported only for what this page did: shown on a visible screen, or handed to a live region.
const reported = new Set();

function report(message, state) {
  const key = `${message.id} ${state}`;
  if (!message.dataset.report || message.dataset.known.includes(state) || reported.has(key)) return;
  reported.add(key);
  post(message.dataset.report, { csrf, request_id: crypto.randomUUID(), state }).catch(() => reported.delete(key));
}

const onScreen = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) if (entry.isIntersecting && !document.hidden) report(entry.target, "displayed");
  },
  { rootMargin: "-40px 0px" },
);

function watchMessages() {
  onScreen.disconnect();
  for (const message of document.querySelectorAll("[data-report]")) onScreen.observe(message);
}

// Brings `old` up to date in place, so that focus, typed text and open details survive.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.tagName === "FORM") return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    fresh.hasAttribute(name) ? old.setAttribute(name, fresh.getAttribute(name)) : old.removeAttribute(name);
  }
  "keep" in old.dataset ? extend(old, fresh) : morphChildren(old, fresh);
}

const identity = (node) => [node.nodeName, node.getAttribute?.("id"), node.getAttribute?.("action")].join();

function morphChildren(old, fresh) {
  const unused = new Map();
  for (const node of old.childNodes) unused.set(identity(node), [...(unused.get(identity(node)) ?? []), node]);
  const pairs = [...fresh.childNodes].map((node) => [unused.get(identity(node))?.shift(), node]);
  for (const node of [...unused.values()].flat()) node.remove();
  let place = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    // Moving an element takes the focus from it, so text gives way instead.
    while (kept?.nodeType === Node.ELEMENT_NODE && place && place.nodeType !== Node.ELEMENT_NODE) place = place.nextSibling;
    if (kept && kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? node, place);
  }
}

// A list that only grows. What is gone keeps its place, so that no other button slides under a pointer.
function extend(list, fresh) {
  const ids = new Set([...fresh.children].map((entry) => entry.id));
  if (list.dataset.keep === "marked") {
    for (const entry of list.children) entry.classList.toggle("gone", !ids.has(entry.id));
  }
  for (const entry of [...fresh.children]) {
    if (byId(entry.id)) {
      morph(byId(entry.id), entry);
      continue;
    }
    list.append(entry);
    if (entry.dataset.announce) {
      announce(entry.dataset.announce);
      report(entry, "announcement_requested");
    }
  }
}

function update(page) {
  const atEnd = byId("reply") && innerHeight + scrollY >= document.body.scrollHeight - 80;
  for (const region of document.querySelectorAll("[data-region]")) {
    const fresh = page.getElementById(region.id);
    if (fresh) morph(region, fresh);
  }
  if (atEnd) scrollTo(0, document.body.scrollHeight);
  watchMessages();
}

// Asks for the same page again. The host answers when something has changed.
async function follow(url) {
  const pause = byId("pause");
  const connection = byId("connection");
  let paused = false;
  let request = new AbortController();
  if (pause) {
    pause.hidden = false;
    pause.addEventListener("click", () => {
      paused = !paused;
      pause.textContent = paused ? "Resume updates" : "Pause updates";
      request.abort();
    });
  }
  // A browser has only six connections to one host, so tabs out of sight give theirs up.
  document.addEventListener("visibilitychange", () => document.hidden && request.abort());
  while (url) {
    if (paused) await next(pause, "click");
    else if (document.hidden) await next(document, "visibilitychange");
    else {
      request = new AbortController();
      const soonest = sleep(LEAST_POLL_MS);
      try {
        const reply = await fetch(url, { signal: request.signal });
        if (reply.status === 401) {
          connection.textContent = "Your session has ended, so this page is out of date. Load it again to sign in.";
          return;
        }
        if (reply.status === 403) return location.reload();
        if (!reply.ok) throw new Error(reply.statusText);
        const page = new DOMParser().parseFromString(await reply.text(), "text/html");
        connection.textContent = "";
        url = page.getElementById("live")?.dataset.url;
        update(page);
        await soonest;
      } catch (error) {
        if (error.name === "AbortError") continue;
        connection.textContent ||= "The host does not answer, so this page may be out of date. Trying again…";
        await sleep(RETRY_MS);
      }
    }
  }
}

function keepDraft(form) {
  const { text, request_id: requestId } = form.elements;
  const outcome = form.querySelector("output");
  const key = form.dataset.draft;
  let sending = false;
  text.value ||= stored(key) ?? "";
  text.addEventListener("input", () => {
    stored(key, text.value);
    requestId.value = crypto.randomUUID(); // The same text keeps its UUID, so sending it again is safe.
  });
  text.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (sending) return;
    const sent = text.value;
    sending = true;
    outcome.value = "Sending…";
    try {
      const { held } = await post(form.action, new FormData(form));
      if (text.value.startsWith(sent)) text.value = text.value.slice(sent.length);
      text.dispatchEvent(new Event("input"));
      outcome.value = held ? "Stored for the agent to read." : "Stored. No agent holds this conversation now.";
    } catch (error) {
      outcome.value = error.refused
        ? `Not sent: ${error.message}. Your text is kept.`
        : "No answer came. Your text is kept, and sending it again is safe.";
    }
    sending = false;
  });
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.hasAttribute("data-quiet")) return;
  event.preventDefault();
  post(form.action, new FormData(form)).then(
    () => announce("Acknowledged."),
    () => form.submit(),
  );
});

for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(`${button.previousElementSibling.textContent}\n`);
    button.firstChild.nodeValue = "Copied";
    announce("Copied.");
  });
}

findSession();
if (byId("reply")) {
  keepDraft(byId("reply"));
  if (byId("live")) byId("transcript").lastElementChild?.scrollIntoView({ block: "center" });
}
watchMessages();
document.addEventListener("visibilitychange", watchMessages);
if (byId("live")) follow(byId("live").dataset.url);
