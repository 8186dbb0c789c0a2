// Every page works without this script. It adds live updates, drafts and reports of delivery.
//
// A page names the address to poll in `#live`, and each `[data-region]` follows the element of the same id there.
// A form that posts from inside a region is sent in place, and the notice or the alert of the page that answers
// it is shown, unless the form has `data-leaves`. Give each entry of a list an id.
// Every change goes through `steadily`.

const LEAST_POLL_MS = 500;
const LONGEST_POLL_MS = 45000;
const RETRY_MS = 3000;
const REACTION_MS = 700;
const REACH_PX = 250;
const ACTING = 'form:has([name="request_id"]) button:not([type="button"])';
const FIELDS = '[data-region] form[method="post"] :is(textarea, select, input:not([type="hidden"], [type="password"]))';
const ENTRY = "article, tr, li";
const { actor, base, csrf, signedOut } = document.body.dataset;
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const next = (target, event) => new Promise((resolve) => target.addEventListener(event, resolve, { once: true }));
const parsed = async (reply) => new DOMParser().parseFromString(await reply.text(), "text/html");

// A browser may refuse storage, and the page must go on without it.
function stored(key, value, storage = "localStorage") {
  try {
    if (value === undefined) return window[storage].getItem(key);
    value ? window[storage].setItem(key, value) : window[storage].removeItem(key);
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

// One notice shows at a time. It lies over the page, so that it moves nothing, and away from the focus.
function tell(notice) {
  notice?.removeAttribute("autofocus");
  steadily(({ focused }) => {
    byId("notice").replaceChildren(...(notice ? [notice] : []));
    byId("notices").classList.toggle("high", (focused?.getBoundingClientRect().top ?? pointer?.y) > innerHeight * 0.6);
    byId("dismiss").hidden = !notice;
  });
}

function warn(text) {
  tell(Object.assign(document.createElement("p"), { className: "notice warn", role: "alert", textContent: text }));
}

// Delivery is reported only for what this page did: shown on a visible screen, or handed to a live region.
const reported = new Set();

function report(message, state) {
  const key = `${message.id} ${state}`;
  if (!message.dataset.report || message.dataset.known.includes(state) || reported.has(key)) return;
  reported.add(key);
  const body = new URLSearchParams({ csrf, request_id: crypto.randomUUID(), state });
  const failed = () => reported.delete(key);
  fetch(message.dataset.report, { method: "POST", body, headers: { accept: "application/json" } })
    .then((reply) => reply.ok || failed(), failed);
}

const inSight = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) if (entry.isIntersecting && !document.hidden) report(entry.target, "displayed");
  },
  { rootMargin: "-40px 0px" },
);

function watchMessages() {
  inSight.disconnect();
  for (const message of document.querySelectorAll("[data-report]")) inSight.observe(message);
}

// Keeping still

let pointer = null;
let slack = 0;
let formerPlaces = [];
const pointed = () => pointer && document.elementFromPoint(pointer.x, pointer.y);
const pointedButton = () => pointed()?.closest(ACTING);

function isOnScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return element.checkVisibility() && bottom > 0 && top < innerHeight;
}

// Scrolls by any distance, and makes room where the page is too short for that.
function slide(distance) {
  const wanted = scrollY - slack + distance;
  slack = Math.max(0, -wanted);
  main.style.marginTop = `${slack}px`;
  document.body.style.minHeight = wanted > 0 ? `${wanted + innerHeight}px` : "";
  scrollTo(scrollX, wanted);
}

function clearPointer(aimed) {
  for (let step = 0; step < 50 && pointedButton() && pointedButton() !== aimed; step++) slide(-12);
}

// A press may lead to another page, which learns where the pointer rests only once that moves.
function carryPointer() {
  addEventListener("pagehide", () => stored("pointer", pointer && JSON.stringify([pointer.x, pointer.y]), "sessionStorage"));
  addEventListener("pageshow", () => {
    const [x, y] = JSON.parse(stored("pointer", undefined, "sessionStorage")) ?? [];
    if (x === undefined || pointer || performance.getEntriesByType("navigation")[0]?.type !== "navigate") return;
    pointer = { x, y };
    clearPointer();
  });
}

// Changes the page around what the person is about to use, and lets no other button come under the pointer.
function steadily(change) {
  const aimed = pointedButton();
  const focused = main.contains(document.activeElement) && document.activeElement !== main ? document.activeElement : null;
  const home = focused?.closest(ENTRY) ?? focused?.closest("[data-region]");
  const entry = pointed()?.closest(ENTRY);
  const shown = all(ACTING).filter(isOnScreen);
  const near = shown.find((button) => entry?.contains(button)) ?? (entry?.querySelector(ACTING) && entry);
  const anchor = [aimed, focused, near].find((each) => each && !each.closest("#notices") && isOnScreen(each));
  const top = anchor?.getBoundingClientRect().top;
  const now = performance.now();
  formerPlaces = formerPlaces.filter(({ until }) => until > now);
  for (const button of shown) formerPlaces.push({ button, box: button.getBoundingClientRect(), until: now + REACTION_MS, from: pointer });

  change({ pointed: pointed(), focused });

  slide(anchor?.checkVisibility() ? anchor.getBoundingClientRect().top - top : slack);
  clearPointer(aimed);
  focused?.focus({ preventScroll: true });
  if (home && (document.activeElement !== focused || focused.disabled)) {
    home.tabIndex = -1; // The focus rests on the entry, and never passes to another button.
    home.focus({ preventScroll: true });
  }
}

// A finger, or a pointer on its way, may have been meant for a button that has just left this place.
function guardPress(event) {
  const pressed = event.target.closest(ACTING);
  if (!pressed || !event.detail) return;
  const displaced = ({ button, box, until, from }) =>
    button !== pressed && until > event.timeStamp &&
    (!pointer || (from && Math.hypot(from.x - event.x, from.y - event.y) < REACH_PX)) &&
    box.left <= event.x && event.x < box.right && box.top <= event.y && event.y < box.bottom;
  if (event.detail > 1) event.preventDefault(); // The first click may have brought this button here.
  else if (formerPlaces.some(displaced)) {
    event.preventDefault();
    warn("The page changed as you pressed, so nothing was done. Look again, then press.");
  }
}

// Typed text

const isTicked = (field) => field.type === "checkbox" || field.type === "radio";

function isChanged(field) {
  if (field.options) return field.selectedIndex !== Math.max(0, [...field.options].findIndex((each) => each.defaultSelected));
  return isTicked(field) ? field.checked !== field.defaultChecked : field.value.trim() !== field.defaultValue.trim();
}

const isUnsent = (field) => isChanged(field) && !field.readOnly;

function draftKey(field) {
  const action = field.form.getAttribute("action")?.slice(base.length);
  return ["draft", actor, field.closest("[id]").id, action, field.name, isTicked(field) ? field.value : ""].join(" ");
}

function saveDrafts(form) {
  for (const field of all(FIELDS, form)) {
    const draft = isUnsent(field) ? JSON.stringify(isTicked(field) ? field.checked : field.value) : "";
    stored(draftKey(field), draft);
  }
}

function restoreDrafts(root) {
  for (const field of all(FIELDS, root)) {
    const draft = stored(draftKey(field));
    if (!draft || isChanged(field)) continue;
    field[isTicked(field) ? "checked" : "value"] = JSON.parse(draft);
    field.closest("details")?.toggleAttribute("open", true);
  }
}

// Bringing a page up to date in place

const KEPT_ATTRIBUTES = ["open", "tabindex", "aria-busy"];

function morph(old, fresh, inUse) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.name === "request_id") return; // It stays the same, so sending a form again is safe.
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (KEPT_ATTRIBUTES.includes(name) || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    fresh.hasAttribute(name) ? old.setAttribute(name, fresh.getAttribute(name)) : old.removeAttribute(name);
  }
  morphChildren(old, fresh, inUse);
}

// A button or a field is never reused for another purpose.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const purpose = ["action", "name", node.tagName === "BUTTON" ? "value" : "type"].map((name) => node.getAttribute(name));
  return node.getAttribute("id") ?? [node.nodeName, node.classList[0], ...purpose].join();
}

// What the host no longer lists stays while it is in use, and in a list with `data-keep` for good.
function stays(node, { pointed, focused }) {
  if (node.nodeType !== Node.ELEMENT_NODE) return false;
  if ("keep" in node.parentNode.dataset || node.matches(".unsent") || all(FIELDS, node).some(isUnsent)) return true;
  return node.querySelector(ACTING) && isOnScreen(node) && (node.parentNode.contains(pointed) || node.contains(focused));
}

function retire(node) {
  if (node.classList.contains("gone")) return;
  node.classList.add("gone");
  node.classList.toggle("unsent", all(FIELDS, node).some(isUnsent));
  for (const button of all(ACTING, node)) button.disabled = true;
  for (const field of all(FIELDS, node)) field.readOnly = true;
  for (const form of all("form", node)) saveDrafts(form);
}

function morphChildren(old, fresh, inUse) {
  const unused = Map.groupBy(old.childNodes, identity);
  const pairs = [...fresh.childNodes].map((node) => [unused.get(identity(node))?.shift(), node]);
  const left = new Set([...unused.values()].flat());
  const grows = "keep" in old.dataset;
  for (const node of left) {
    if (!stays(node, inUse)) node.remove();
    else if (old.dataset.keep !== "") retire(node);
  }
  let place = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node, inUse);
    // Moving an element loses how far it was scrolled, so text gives way instead.
    const givesWay = (other) => left.has(other) || (kept?.tagName && !other.tagName);
    while (place && givesWay(place)) place = place.nextSibling;
    if (kept && kept === place) place = place.nextSibling;
    else if (!grows) old.insertBefore(kept ?? node, place);
    else if (!kept) old.append(node);
    if (kept || !node.tagName) continue;
    restoreDrafts(node);
    if (node.dataset.announce) {
      announce(node.dataset.announce);
      report(node, "announcement_requested");
    }
  }
}

function update(page) {
  const atEnd = byId("reply") && innerHeight + scrollY >= document.body.scrollHeight - 120;
  steadily((inUse) => {
    byId("connection").textContent = "";
    for (const region of all("[data-region]")) {
      const fresh = page.getElementById(region.id);
      if (fresh) morph(region, fresh, inUse);
    }
    if (atEnd) scrollTo(0, document.body.scrollHeight);
  });
  watchMessages();
}

let request = null;
let atOnce = false;

// Asks for the same page again. The host answers when something has changed, or at once without `live`.
async function follow(address) {
  const pause = byId("pause");
  const connection = byId("connection");
  let paused = false;
  if (pause) {
    pause.hidden = false;
    pause.addEventListener("click", () => {
      paused = !paused;
      pause.textContent = paused ? "Resume updates" : "Pause updates";
      request.abort();
    });
  }
  // A browser has only six connections to one host, so tabs out of sight give theirs up.
  document.addEventListener("visibilitychange", () => request?.abort());
  while (address) {
    request = new AbortController();
    const interrupted = next(request.signal, "abort");
    if ((paused || document.hidden) && !atOnce) {
      await interrupted;
      continue;
    }
    const url = new URL(address, location);
    const about = document.querySelector("#notice [data-about]")?.dataset.about;
    if (about) url.searchParams.set("about", about);
    if (atOnce || connection.textContent) url.searchParams.delete("live");
    atOnce = false;
    let rest = sleep(LEAST_POLL_MS);
    try {
      const reply = await fetch(url, { signal: AbortSignal.any([request.signal, AbortSignal.timeout(LONGEST_POLL_MS)]) });
      if (reply.status === 403 || reply.status === 404) return location.reload();
      if (reply.status === 401) {
        connection.textContent = "Your session has ended, so this page is out of date. Load it again to sign in. What you typed is kept.";
        return;
      }
      if (!reply.ok) throw new Error(reply.statusText);
      const page = await parsed(reply);
      address = page.getElementById("live")?.dataset.url;
      update(page);
    } catch {
      if (request.signal.aborted) continue;
      connection.textContent ||= "The host does not answer, so this page may be out of date. Trying again…";
      rest = sleep(RETRY_MS);
    }
    document.dispatchEvent(new Event("polled"));
    await Promise.race([rest, interrupted]);
  }
}

// Sending a form in place

let warnedOf;

function renewId(form) {
  if (form.elements.request_id) form.elements.request_id.value = crypto.randomUUID();
}

// What was typed in an entry, and would not go with this button, stops the first press.
function wouldDropText(form, button) {
  const goes = (field) => field.form === form && !button?.formNoValidate;
  const dropped = all(FIELDS, form.closest(ENTRY) ?? form).find((field) => isChanged(field) && !goes(field));
  if (!dropped || warnedOf === button) return false;
  warnedOf = button;
  const label = (dropped.labels[0]?.innerText.trim() ?? dropped.name).split("\n")[0].replace(" (required)", "");
  warn(`Nothing was sent yet. What you entered under “${label}” does not go with “${button?.innerText}”. Press it again to go on without that.`);
  return true;
}

// Says whether the host did what the form asks.
async function post(form, button, body) {
  let reply, page;
  try {
    const signal = AbortSignal.timeout(LONGEST_POLL_MS);
    reply = await fetch(button?.getAttribute("formaction") ?? form.getAttribute("action"), { method: "POST", body, signal });
    page = await parsed(reply);
  } catch {
    warn("No answer came. What you typed is kept, and sending it again is safe.");
    return false;
  }
  if (reply.status < 500) renewId(form);
  const notice = page.querySelector('#notice > *, main [role="alert"]');
  if (reply.redirected && !notice) announce("Sent.");
  if (notice || reply.ok) tell(notice);
  else warn(`That was refused: ${page.body.textContent.trim().slice(0, 200)}`);
  return reply.redirected;
}

async function send(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  form.ariaBusy = "true";
  const done = await post(form, button, body);
  if (done) for (const field of all(FIELDS, form)) stored(draftKey(field), "");
  if (request) {
    atOnce = true;
    request.abort();
    await next(document, "polled");
  } else if (done) location.reload();
  steadily(() => {
    form.ariaBusy = null;
    if (!done) return;
    const gone = form.closest(".gone");
    if (gone) return gone.classList.remove("unsent");
    const typedSince = all("textarea", form).map((box) => [box, box.value.replace(body.get(box.name), "")]);
    form.reset();
    for (const [box, text] of typedSince) box.value = text;
    saveDrafts(form);
  });
}

// A form that leads to another page would end on the browser's error page while the host restarts.
async function leaveIfAnswered(form) {
  form.ariaBusy = "true";
  const signal = AbortSignal.timeout(LONGEST_POLL_MS);
  const reply = await fetch("/static/icon.svg", { cache: "no-store", signal }).catch(() => null);
  form.ariaBusy = null;
  if (reply?.ok) form.submit();
  else warn("The host does not answer, so nothing was sent. What you entered is still here: try again.");
}

for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, (event) => (pointer = event.pointerType === "touch" ? null : event));
}
document.documentElement.addEventListener("pointerleave", () => (pointer = null));
document.addEventListener("click", guardPress, { capture: true });
document.addEventListener("toggle", () => clearPointer(), { capture: true });

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches('[data-region] form[method="post"]:not([data-leaves]), [data-typed]')) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  if ("typed" in form.dataset) leaveIfAnswered(form);
  else if (!wouldDropText(form, event.submitter)) send(form, event.submitter);
});

document.addEventListener("input", ({ target }) => {
  if (!target.matches(FIELDS)) return;
  warnedOf = undefined;
  saveDrafts(target.form);
  renewId(target.form);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && byId("notice")) tell(null);
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.closest("#reply")?.requestSubmit();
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
carryPointer();
restoreDrafts(document);
if (byId("notice")) {
  byId("dismiss").hidden = !byId("notice").firstElementChild;
  byId("dismiss").addEventListener("click", () => tell(null));
}
if (byId("reply") && byId("live")) byId("transcript").lastElementChild?.scrollIntoView({ block: "center" });
watchMessages();
document.addEventListener("visibilitychange", watchMessages);
if (byId("live")) follow(byId("live").dataset.url).finally(() => {
  request = null;
  document.dispatchEvent(new Event("polled"));
});
