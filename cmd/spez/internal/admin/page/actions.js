// Asking the operator, acting, and saying what came of it.

// ask opens the dialog, and resolves to whether it was confirmed. The safe choice has the focus.
function ask(title, body, label, {danger, check} = {}) {
  const dialog = document.querySelector("dialog");
  const confirm = h(danger ? "button.primary.danger" : "button.primary", label);
  const form = h("form", h("h2", {id: "dialog-title"}, visible(title)), body,
    h("div.row", h("span.end"), button("Go back", () => dialog.close()), confirm));
  form.addEventListener("submit", async e => {
    e.preventDefault();
    if (!check || await check()) dialog.close("yes");
  });
  dialog.replaceChildren(form);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise(resolve => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), {once: true});
  });
}

let toastTimer;

// toast shows lines of text for a while, or if they tell of a failure, until they are closed.
function toast(lines, {failed, stays = failed} = {}) {
  clearTimeout(toastTimer);
  const close = failed && button("Close", () => {
    trail[0]?.[0].focus({preventScroll: true});
    toast([]);
  });
  fill("#toast", lines.length > 0 && h("div.row", h("div", lines), close));
  if (lines.length > 0 && !stays) toastTimer = setTimeout(() => toast([]), 8000);
}

const verbs = {
  pause: () => "The pause is stored.",
  resume: () => "Resumed.",
  resend: n => `Sent ${plural(n, "row")}.`,
  dismiss: n => `Dismissed ${plural(n, "row")}.`,
  redrive: n => `Redrove ${plural(n, "dead letter")}.`,
  purge: n => `Purged ${plural(n, "dead letter")}.`,
  retry: () => "The message is due now.",
  signal: () => "The run has the signal.",
  fire: () => "The schedule's message is sent.",
  resync: () => "The resync has begun.",
  cancel: () => "The message is cancelled.",
};

function report(action, {changed, outdated, refused, refusals = [], error}) {
  const lines = [
    changed > 0 && h("p", verbs[action.verb](changed)),
    outdated > 0 && h("p", `Cleared ${plural(outdated, "row")} with nothing to send: `,
      "deleted, written again or filtered out since."),
    refused > 0 && h("p.bad", `Still rejected: ${plural(refused, "row")}.`),
    ...refusals.slice(0, 3).map(r => h("p", data(r.key), ` of ${r.table}: `, data(r.reason))),
    error && h("p.bad", prose(error)),
  ].filter(Boolean);
  const nothing = h("p", "Nothing was changed: it had already moved on.");
  toast(lines.length > 0 ? lines : [nothing], {failed: Boolean(error || refused)});
}

// underWay has the actions whose effect the page does not show yet, so that a second press repeats none.
const underWay = new Set();

// act asks first, if there is a question. The action is fixed before that, so it is what was confirmed.
async function act(action, {question, warning, label, danger} = {}) {
  const id = JSON.stringify([action.verb, action.feed, action.queue, action.key]);
  if (underWay.has(id)) return;
  label ??= action.verb[0].toUpperCase() + action.verb.slice(1);
  if (question && !await ask(question, h("p", warning), label, {danger})) return;
  underWay.add(id);
  toast([h("p", "Working…")], {stays: true});
  const result = await call("actions", {}, {method: "POST", body: JSON.stringify(action), timeout: 310000})
    .catch(() => ({error: "No answer. It may have been done all the same."}));
  forgetReads();
  await refresh();
  underWay.delete(id);
  report(action, result);
}

// The token is kept for this tab alone, and sent in a header, so no other site's request carries it.
function setToken(value) {
  token = value;
  if (value) sessionStorage.setItem("token", value);
  else sessionStorage.removeItem("token");
  if (!value && view) view.access = "out"; // the server may be down, and keys must not stay on the screen
  startOver();
  render();
}

// tokenFault says why a token does not sign in, or is empty.
async function tokenFault(given) {
  const refused = "That token was not accepted.";
  if (/[^ -~]/.test(given)) return refused; // no header can carry it
  const answer = await call("view", {}, {bearer: given, timeout: 5000}).catch(() => null);
  if (!answer?.access) return "No answer from this process, so the token could not be checked.";
  return answer.access === "in" ? "" : refused;
}

async function signIn() {
  const input = h("input", {
    type: "password", "aria-label": "Admin token", autocomplete: "current-password", required: "",
  });
  const fault = h("p.bad", {role: "alert"});
  const check = async () => {
    fault.textContent = await tokenFault(input.value.trim());
    return fault.textContent === "";
  };
  const body = [h("p.soft", prose("Enter this process's `adminToken`.")), input, fault];
  if (await ask("Sign in", body, "Sign in", {check})) setToken(input.value.trim());
}
