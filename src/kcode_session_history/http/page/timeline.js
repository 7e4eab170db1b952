// The slider, and the exact model input as of the event that it stands on.

const ITEMS_A_BLOCK = 50;

class Timeline {
  constructor(onMove) {
    this.onMove = onMove;
    this.loading = false;
    this.open(null);
    for (const input of [byId("slider"), byId("at")]) {
      input.oninput = () => input.value && this.moveTo(Math.round(input.valueAsNumber));
    }
    byId("save").onclick = () => this.save();
  }

  open(id) {
    Object.assign(this, { id, log: null, at: 0, shown: null, blocks: [] });
    delete byId("input").dataset.at;
    byId("input").replaceChildren();
    byId("event").replaceChildren();
    byId("save").disabled = true;
  }

  /** Takes a newer log. A slider that stood at the end stays at the end. */
  set(log) {
    const following = !this.log || this.at === this.log.events.length;
    this.log = log;
    byId("slider").max = byId("at").max = log.events.length;
    byId("total").textContent = `of ${number(log.events.length)}`;
    if (following || this.at > log.events.length) this.moveTo(log.events.length);
  }

  moveTo(position) {
    if (!this.log) return;
    this.at = Math.max(0, Math.min(position, this.log.events.length));
    byId("slider").value = byId("at").value = this.at;
    this.onMove(this.at);
    if (this.log.status) this.load().catch(report);
    else byId("event").textContent = "It cannot be replayed: its metadata or its archive is not here.";
  }

  /** Fetches one input at a time, and skips the places that the slider has already left. */
  async load() {
    if (this.loading) return;
    this.loading = true;
    byId("input").setAttribute("aria-busy", true);
    try {
      while (this.log?.status && this.shown !== this.at) {
        const { id, at, shown, blocks } = this;
        const input = await call("inspector/input", shown === null ? { id, at } : { id, at, shown });
        if (blocks === this.blocks) this.show(at, input); // or else a session was opened meanwhile
      }
    } finally {
      this.loading = false;
      byId("input").removeAttribute("aria-busy");
    }
  }

  show(at, { kept, items: rest, footer, status }) {
    const items = this.blocks.flatMap((block) => block.items).slice(0, kept).concat(rest);
    const [time, type, gist, boxId] = this.log.events[at - 1] ?? ["", "before any event", ""];
    const { current_context_tokens: tokens, context_limit_tokens: limit } = status;
    byId("event").replaceChildren(
      html("code", "", type),
      html("span", "gist", gist),
      html("span", "legend", when(time)),
      html("b", tokens > limit ? "over" : "", counted(tokens, "token")),
    );
    const pane = byId("input");
    this.place(items, pane);
    pane.append(html("span", "footer", footer));
    pane.querySelector(".touched")?.classList.remove("touched");
    const index = items.findIndex(([id, marker]) => id === boxId && !marker);
    const touched = this.blocks[Math.floor(index / ITEMS_A_BLOCK)]?.node.children[index % ITEMS_A_BLOCK];
    touched?.classList.add("touched");
    scrollWithin(pane, touched ?? pane.lastChild);
    pane.dataset.at = this.shown = at;
    byId("save").disabled = false;
  }

  /** Rebuilds only the blocks that changed. The browser lays out only those in view. */
  place(items, pane) {
    pane.querySelector(".footer")?.remove();
    const count = Math.ceil(items.length / ITEMS_A_BLOCK);
    for (const { node } of this.blocks.splice(count)) node.remove();
    for (let index = 0; index < count; index++) {
      const own = items.slice(index * ITEMS_A_BLOCK, (index + 1) * ITEMS_A_BLOCK);
      const old = this.blocks[index];
      if (old?.items.length === own.length && own.every((it, at) => it[2] === old.items[at][2])) continue;
      const node = html("span", "block", ...own.map(itemNode));
      if (old) old.node.replaceWith(node);
      else pane.append(node);
      this.blocks[index] = { items: own, node };
    }
  }

  save() {
    const url = URL.createObjectURL(new Blob([byId("input").textContent], { type: "text/plain" }));
    fill(html("a"), { href: url, download: `${this.id}-at-${this.shown}.txt` }, []).click();
    URL.revokeObjectURL(url);
  }
}

/** Brings a node into view without moving the page, and the slider with it, under the pointer. */
function scrollWithin(pane, node) {
  const outer = [pane.closest("main"), document.scrollingElement];
  const places = outer.map((scroller) => scroller.scrollTop);
  node.scrollIntoView({ block: "nearest" });
  outer.forEach((scroller, index) => (scroller.scrollTop = places[index]));
}

function itemNode([, marker, text]) {
  const [header] = text.split("\n", 1);
  const body = `${text.slice(header.length)}\n\n`;
  return html("span", marker ? "item marker" : "item", html("b", "", header), body);
}
