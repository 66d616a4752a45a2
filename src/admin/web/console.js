// @ts-check
// Refreshes live pages, shows times in the browser's time zone, and binds "/" to the search box.
// Every page also works without this script.

const REFRESH_INTERVAL_MS = 2000;
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const AGE_FORMAT = new Intl.RelativeTimeFormat("en");

let lastRefreshAt = Date.now();

/** @param {Document} page */
function localiseTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    time.textContent = TIME_FORMAT.format(new Date(time.dateTime));
  }
}

/**
 * Updates `current` to match `updated`, changing only the nodes that differ so that focus is preserved.
 * Selected text is not replaced, so that it can be copied.
 * @param {Node} current
 * @param {Node} updated
 */
function patchNode(current, updated) {
  if (current.isEqualNode(updated)) return;
  if (current instanceof Element && updated instanceof Element && hasSameStructure(current, updated)) {
    for (const { name } of [...current.attributes]) {
      if (!updated.hasAttribute(name)) current.removeAttribute(name);
    }
    for (const { name, value } of updated.attributes) current.setAttribute(name, value);
    [...current.childNodes].forEach((child, index) => patchNode(child, updated.childNodes[index]));
  } else if (!isSelected(current)) {
    current.parentNode?.replaceChild(updated.cloneNode(true), current);
  }
}

/**
 * Compares ids too: a button with a different id has a different action and must not inherit the focus.
 * @param {Element} first
 * @param {Element} second
 */
function hasSameStructure(first, second) {
  return first.tagName === second.tagName && first.id === second.id && first.childNodes.length === second.childNodes.length;
}

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return Boolean(selection && !selection.isCollapsed && selection.containsNode(node, true));
}

/** @returns {Promise<Document | undefined>} Undefined if the request failed or returned no console page. */
async function fetchCurrentPage() {
  try {
    const response = await fetch(location.href, {
      headers: { "X-Refresh": "1" },
      signal: AbortSignal.timeout(5 * REFRESH_INTERVAL_MS),
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return page.getElementById("stale") ? page : undefined;
  } catch {
    return undefined;
  }
}

/** @param {number} seconds */
function formatAge(seconds) {
  if (seconds < 120) return AGE_FORMAT.format(-Math.round(seconds), "second");
  if (seconds < 7200) return AGE_FORMAT.format(-Math.round(seconds / 60), "minute");
  return AGE_FORMAT.format(-Math.round(seconds / 3600), "hour");
}

// Uses fetch because a page reload would stop refreshing permanently if it failed during a relay
// restart.
async function refreshPage() {
  const updated = await fetchCurrentPage();
  document.getElementById("stale")?.toggleAttribute("hidden", Boolean(updated));
  if (!updated) {
    document.title = `⚠ Not answering · ${document.querySelector(".brand small")?.textContent}`;
    document.getElementById("age")?.replaceChildren(formatAge((Date.now() - lastRefreshAt) / 1000));
  } else if (Boolean(updated.querySelector("nav")) !== Boolean(document.querySelector("nav"))) {
    // The session has ended, or another tab has logged in.
    return location.reload();
  } else {
    lastRefreshAt = Date.now();
    document.title = updated.title;
    localiseTimes(updated);
    for (const selector of ["nav", "main"]) {
      const current = document.querySelector(selector);
      const replacement = updated.querySelector(selector);
      if (current && replacement) patchNode(current, replacement);
    }
    if (!updated.body.hasAttribute("data-live")) return;
  }
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  const isTyping = event.target instanceof HTMLInputElement;
  if (event.key === "/" && !event.ctrlKey && !event.metaKey && !isTyping && search instanceof HTMLInputElement) {
    event.preventDefault();
    search.focus();
    search.select();
  }
});

localiseTimes(document);
if (document.body.hasAttribute("data-live")) setTimeout(refreshPage, REFRESH_INTERVAL_MS);
