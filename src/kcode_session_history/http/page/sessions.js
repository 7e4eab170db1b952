// The list of sessions: a page at a time, filtered by phase or found by ID.

const PAGE = 50;

function sessionLink(id, title, ...facts) {
  const link = html("a", "", html("b", "", title), html("span", "facts", ...facts));
  return fill(link, { href: linkTo(id), "data-id": id }, []);
}

function summaryLink({ id, phase, damaged, updated_at: updated, state }) {
  const short = String(state.sessionId ?? id).slice(0, 8);
  return sessionLink(
    id,
    state.firstUserMessage || `Session ${short}`,
    phaseBadge(damaged ? null : phase),
    html("code", "", short),
    html("span", "", ago(updated)),
  );
}

const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });

function ago(time) {
  const minutes = (Date.parse(time) - Date.now()) / 60_000;
  if (Number.isNaN(minutes)) return "";
  const [unit, size] = [["day", 1440], ["hour", 60]].find(([, least]) => -minutes >= least) ?? ["minute", 1];
  return Math.abs(minutes) < 1 ? "just now" : relative.format(Math.trunc(minutes / size), unit);
}

class SessionList {
  constructor() {
    this.phase = "";
    this.node = byId("sessions");
    this.more = html("p", "empty", "Loading…");
    const onSight = ([{ isIntersecting }]) => isIntersecting && this.extend().catch(report);
    new IntersectionObserver(onSight, { root: this.node, rootMargin: "400px" }).observe(this.more);
    byId("find").oninput = () => this.reset();
    for (const [phase, label] of Object.entries({ "": "All", ...PHASES })) {
      const button = fill(html("button", "", label), { value: phase }, []);
      button.onclick = () => {
        this.phase = phase;
        byId("find").value = "";
        this.reset();
      };
      byId("phases").append(button);
    }
  }

  reset() {
    for (const button of byId("phases").children) {
      button.setAttribute("aria-pressed", button.value === this.phase && !byId("find").value);
    }
    this.node.scrollTop = 0;
    this.load().catch(report);
  }

  /** Shows what is new, unless the reader has scrolled down or is searching. */
  async refresh() {
    if (this.node.scrollTop === 0 && !byId("find").value) await this.load();
  }

  async load() {
    const request = (this.request = {});
    const prefix = byId("find").value.trim();
    const found = prefix ? await call("inspector/find", { prefix }) : null;
    const page = found ? {} : await this.page();
    if (request !== this.request) return;
    const links = found?.map((id) => sessionLink(id, id)) ?? page.conversations.map(summaryLink);
    const look = links.map((link) => link.dataset.id + link.textContent).join();
    if (look === this.look && page.next === this.next) return;
    this.look = look;
    this.node.replaceChildren(...(links.length ? [] : [html("p", "empty", "No sessions.")]));
    this.add(links, page.next);
  }

  async extend() {
    const { next, phase } = this;
    const page = await this.page(next);
    if (next === this.next && phase === this.phase) this.add(page.conversations.map(summaryLink), page.next);
  }

  page(after) {
    const { phase } = this;
    return call(`${ROUTES}/summaries`, { limit: PAGE, ...(phase && { phase }), ...(after && { after }) });
  }

  add(links, next) {
    this.next = next;
    this.more.remove();
    this.node.append(...links, ...(next ? [this.more] : []));
    this.select(this.selected);
  }

  select(id) {
    this.selected = id;
    for (const link of this.node.querySelectorAll("a")) {
      link.setAttribute("aria-current", link.dataset.id === id);
    }
  }
}
