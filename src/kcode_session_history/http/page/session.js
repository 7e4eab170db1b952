// One session: what holds it up, its lifecycle, its usage, and its records in tabs.

const MOST_RECORDS = 200;
const MOST_JSON = 2000;

function diagnose({ record, commands, stops }, log) {
  const failure = record.ingress_failures.at(-1);
  const cause = failure ? ` Last failure, at ${failure.stage}: ${failure.message}` : "";
  const head = commands.find((command) => command.status !== "complete");
  const stop = stops.find((request) => request.status === "pending");
  const due = record.ingress_next_attempt_at;
  const notes = {
    active: [
      head?.status === "pending" &&
        `Command ${head.sequence} (${head.kind}) has waited for a worker since ${when(head.createdAt)}.`,
      head?.status === "processing" &&
        `Command ${head.sequence} (${head.kind}) has been processing since ${when(head.processingStartedAt)}.`,
      log?.openCalls?.length && `The call to ${log.openCalls[0]} has no result yet.`,
    ],
    ingress_pending: [due ? `Ingress is due again at ${when(due)}.` : "Waiting for an ingress worker.", cause],
    ingress_in_progress: [`A worker holds the writer lane; it last wrote at ${when(record.updated_at)}.`],
    ingress_failed: ["Ingress has failed, and waits for a manual retry.", cause],
  }[record.phase];
  return notes && [...notes, stop && `A ${stop.scope} stop is pending.`].filter(Boolean).join(" ");
}

function usageFigures(status) {
  const dollars = status.estimated_cost_usd_nanos / 1e9;
  const unpriced = status.unpriced_provider_calls;
  return [
    ["Context now", `${number(status.current_context_tokens)} / ${number(status.context_limit_tokens)}`],
    ["Fully hydrated", number(status.fully_hydrated_context_tokens)],
    ["Fresh input", number(status.non_cached_input_tokens)],
    ["Cached input", number(status.cached_input_tokens)],
    ["Thinking", number(status.thinking_tokens)],
    ["Output", number(status.output_tokens)],
    [unpriced ? `Cost, without ${counted(unpriced, "unpriced call")}` : "Cost", `$${dollars.toFixed(4)}`],
  ].map(([label, figure]) => html("div", "", html("dt", "", label), html("dd", "", figure)));
}

/** Lists records, newest first. `describe` gives a title, a status, a time and the details. */
function recordList(records, describe) {
  const cards = records.slice(-MOST_RECORDS).reverse().map((record) => {
    const [title, status, time, ...details] = describe(record);
    return html(
      "div",
      "record",
      html("p", "", html("b", "", title), status && html("code", "", status), html("span", "legend", when(time))),
      ...details.map((detail) => detail && html("pre", "", detail)),
    );
  });
  const older = records.length - cards.length;
  const note = cards.length ? older && `And ${number(older)} older.` : "None.";
  return html("div", "scroller", ...cards, note && html("p", "empty", note));
}

function labelled(label, value) {
  const text = value === null ? "" : JSON.stringify(value);
  return text && `${label} ${text.slice(0, MOST_JSON)}${text.length > MOST_JSON ? "…" : ""}`;
}

const describeFailure = (it) => [`Attempt ${it.attempt} at ${it.stage}`, it.code, it.at, it.message];
const describeStop = (it) => [`Stop the ${it.scope}`, it.status, it.requestedAt, labelled("outcome", it.outcome)];
const describeCommand = (it) => [
  `${it.sequence}. ${it.kind}`,
  it.cancelRequested ? `${it.status}, cancel requested` : it.status,
  it.createdAt,
  labelled("payload", it.payload),
  labelled("outcome", it.outcome),
];

class SessionView {
  constructor(onChange) {
    this.onChange = onChange;
    this.tab = "Boxes";
    this.plot = new Plot(byId("plot"), (at) => this.timeline.moveTo(at));
    this.timeline = new Timeline((at) => {
      this.plot.mark(at);
      this.events.reveal(at - 1);
    });
    this.boxes = new Rows("boxes", ["Box", "Name", "Owner", "State", "Tokens", "Hidden"], (box) => {
      const [id, name, owner, state, stale, shown, hidden] = box;
      const badge = html("span", `badge ${stale ? "stale" : state}`, stale ? `${state}, stale` : state);
      return this.row(id, "", [name, owner, badge, number(shown), hidden && number(hidden)]);
    });
    this.events = new Rows("events", ["Event", "Type", "About"], ([, type, gist], index) =>
      this.row(index + 1, index + 1 === this.timeline.at ? "current" : "", [type, gist]),
    );
    byId("retry").onclick = () => this.retry().catch(report);
  }

  row(eventId, className, cells) {
    const spans = [String(eventId), ...cells].map((cell) => html("span", "", cell));
    const row = html("button", `row ${className}`, ...spans);
    row.onclick = () => this.timeline.moveTo(eventId);
    return row;
  }

  async open(id) {
    Object.assign(this, { id, control: null, log: null, visit: {}, final: false });
    this.timeline.open(id);
    report(null);
    byId("welcome").hidden = Boolean(id);
    byId("session").hidden = true;
    this.showLog(null);
    if (id) await this.refresh();
  }

  /** The records come first, so that they show even if the log is damaged. */
  async refresh() {
    const { id, visit } = this;
    if (!id || this.final) return;
    const control = await call("inspector/control", { id });
    if (visit !== this.visit) return;
    if (JSON.stringify(control) !== JSON.stringify(this.control)) {
      this.control = control;
      this.draw();
    }
    const log = await call("inspector/log", this.log ? { id, known: this.log.events.length } : { id });
    if (visit !== this.visit) return;
    this.final = control.record.phase === "complete";
    if (log) {
      this.showLog(log);
      this.draw();
      this.timeline.set(log);
    }
  }

  async retry() {
    const { id, version } = this.control.record;
    await call(`${ROUTES}/${encodeURIComponent(id)}/retry-ingress`, {}, { expected_version: version });
    await Promise.all([this.refresh(), this.onChange()]);
  }

  showLog(log) {
    this.log = log;
    this.plot.set(log?.sizes ?? []);
    this.boxes.set(log?.boxes ?? []);
    this.events.set(log?.events ?? []);
    byId("usage").replaceChildren(...(log?.status ? usageFigures(log.status) : []));
    if (log && !log.status && this.tab === "Boxes") this.tab = "Events";
  }

  draw() {
    const { record, edges } = this.control;
    const { sessionId, sessionType } = record.state;
    const id = String(sessionId ?? record.id);
    const diagnosis = diagnose(this.control, this.log);
    byId("session").hidden = false;
    byId("title").textContent = this.log?.title || `Session ${id.slice(0, 8)}`;
    const facts = [
      typeof sessionType === "string" && sessionType,
      record.started_at && `started ${when(record.started_at)}`,
      record.updated_at && `updated ${when(record.updated_at)}`,
    ];
    byId("about").replaceChildren(phaseBadge(record.phase), html("code", "", id), facts.filter(Boolean).join(" · "));
    byId("diagnosis").hidden = !diagnosis;
    byId("diagnosis").className = record.phase;
    byId("diagnosis-text").textContent = diagnosis;
    byId("retry").hidden = record.phase !== "ingress_failed";
    drawDiagram(edges, record.phase);
    this.drawTabs();
  }

  drawTabs() {
    const { record, commands, stops } = this.control;
    const checkpoint = () => html("pre", "scroller", JSON.stringify(record.state, null, 2));
    const tabs = {
      Boxes: [this.boxes.items, () => this.boxes.node],
      Events: [this.events.items, () => this.events.node],
      Commands: [commands, () => recordList(commands, describeCommand)],
      Stops: [stops, () => recordList(stops, describeStop)],
      Failures: [record.ingress_failures, () => recordList(record.ingress_failures, describeFailure)],
      State: [[], checkpoint],
    };
    const buttons = Object.entries(tabs).map(([name, [{ length }]]) => {
      const button = html("button", "", name, length && html("small", "", compact(length)));
      button.onclick = () => {
        this.tab = name;
        this.drawTabs();
        this.events.reveal(this.timeline.at - 1);
        byId("tabs").querySelector("[aria-selected=true]").focus();
      };
      return fill(button, { role: "tab", "aria-selected": name === this.tab }, []);
    });
    byId("tabs").replaceChildren(...buttons);
    const panel = tabs[this.tab][1]();
    if (byId("panel").firstChild !== panel) byId("panel").replaceChildren(panel);
  }
}
