// Joins the list to the view through the address, and keeps both up to date.

const POLL_MILLISECONDS = 3000;

const list = new SessionList();
const view = new SessionView(() => list.load());

function follow() {
  const id = new URLSearchParams(location.hash.slice(1)).get("session");
  list.select(id);
  view.open(id).catch(report);
}

async function poll() {
  if (!document.hidden) {
    await Promise.all([list.refresh(), view.refresh()]).then(() => report(null), report);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("hashchange", follow);
list.reset();
follow();
setTimeout(poll, POLL_MILLISECONDS);
