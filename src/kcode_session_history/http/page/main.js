// Joins the list to the view through the address, and keeps both up to date.

const POLL_MILLISECONDS = 3000;

const inAddress = (name) => new URLSearchParams(location.hash.slice(1)).get(name);

const signInCode = inAddress("sign-in");
if (signInCode) {
  const rest = new URLSearchParams(location.hash.slice(1));
  rest.delete("sign-in");
  history.replaceState(null, "", String(rest) ? `#${rest}` : location.pathname);
  await signIn(signInCode).catch(report);
}

const list = new SessionList();
const view = new SessionView(() => list.load());

function follow() {
  const id = inAddress("session");
  list.select(id);
  view.open(id).catch(report);
}

async function poll() {
  if (!document.hidden) {
    await Promise.all([list.refresh(), view.refresh()]).then(() => report(null), report);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

// Pasting a sign-in address into an open tab changes only the fragment, which loads nothing.
addEventListener("hashchange", () => (inAddress("sign-in") ? location.reload() : follow()));
list.reset();
follow();
setTimeout(poll, POLL_MILLISECONDS);
