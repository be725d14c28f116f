// HTTP requests to the broker's API, and bearer token handling.

import { findElement } from "./dom.js";

const REQUEST_TIMEOUT_MS = 10_000;

/** Moves a #token=... URL fragment into sessionStorage, and removes it from the address bar and history. */
export function storeTokenFromUrl() {
  if (!location.hash.startsWith("#token=")) return;
  sessionStorage.setItem("token", decodeURIComponent(location.hash.slice("#token=".length)));
  history.replaceState(null, "", location.pathname + location.search);
}

export async function fetchView(query) {
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(`api/view?${new URLSearchParams(query)}`, { signal });
  if (response.status === 401) location.reload(); // The token changed; reloading shows the sign-in form.
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

/** POSTs `body` to api/`action`, prompting for the token after each 401. Returns false if the user cancels. */
export async function postAction(action, body) {
  for (let hasPrompted = false; ; hasPrompted = true) {
    const token = (sessionStorage.getItem("token") ?? "").replace(/[^ -~]/g, "?"); // Header values must be ASCII.
    const response = await fetch(`api/${action}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", Authorization: `Bearer ${token}` },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    if (response.ok) return true;
    if (response.status !== 401) throw new Error((await response.json()).error);
    if (!(await promptForToken(hasPrompted))) return false;
  }
}

function promptForToken(isRetry) {
  const dialog = findElement("#ask");
  findElement("#token-error").hidden = !isRetry;
  findElement("#token").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem("token", findElement("#token").value.trim());
      resolve(Boolean(dialog.returnValue));
    };
  });
}
