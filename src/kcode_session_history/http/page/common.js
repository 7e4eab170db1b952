// The scripts in this folder are joined into one module, in the order that _page.py gives.
// Stored text reaches the page only as text nodes: the page's policy forbids parsing any HTML.

const ROUTES = "api/v1/conversations";
const PHASES = {
  active: "Active",
  ingress_pending: "Pending",
  ingress_in_progress: "In progress",
  ingress_failed: "Failed",
  complete: "Complete",
};

const byId = (id) => document.getElementById(id);
const number = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const when = (text) => (Number.isNaN(Date.parse(text)) ? text || "" : dates.format(new Date(text)));
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const linkTo = (id) => `#${new URLSearchParams({ session: id })}`;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

function html(tag, className, ...children) {
  return fill(document.createElement(tag), className ? { class: className } : {}, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function phaseBadge(phase) {
  return html("span", `badge ${phase ?? "damaged"}`, PHASES[phase] ?? "Damaged");
}

/** Calls a route. If the server wants a token, asks for it and calls again. */
async function call(path, query = {}, body = undefined) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
  });
  if (response.status === 401) {
    if (token === sessionStorage.getItem("token")) await askForToken(token !== null);
    return call(path, query, body);
  }
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

let signInFailed = false;

/** Trades a single-use code for the token. A cookie would also be sent to the host's other ports. */
async function signIn(code) {
  const headers = { Authorization: `Bearer ${code}` };
  const response = await fetch("inspector/sign-in", { method: "POST", headers });
  if (response.ok) sessionStorage.setItem("token", (await response.json()).token);
  signInFailed = !response.ok;
}

let asking = null;

function askForToken(wasWrong) {
  asking ??= new Promise((resolve) => {
    let hint = wasWrong ? "That token was refused." : "It is kept in this tab only.";
    if (signInFailed) hint = "That address no longer signs in. Enter the token that came with it.";
    signInFailed = false;
    byId("login-hint").textContent = hint;
    byId("login").onclose = () => {
      const input = byId("token");
      if (input.checkValidity()) sessionStorage.setItem("token", input.value);
      input.value = "";
      asking = null;
      resolve();
    };
    byId("login").showModal();
  });
  return asking;
}

function report(error) {
  byId("problem").hidden = !error;
  byId("problem").textContent = error?.message ?? "";
}

/** A scrolling list that builds only the rows in view. */
class Rows {
  static HEIGHT = 28;

  constructor(className, heading, build) {
    this.build = build;
    this.items = [];
    this.shown = html("div");
    this.spacer = html("div", "spacer", this.shown);
    this.scroller = html("div", "scroller", this.spacer);
    const titles = heading.map((title) => html("span", "", title));
    this.node = html("div", `rows ${className}`, html("div", "row heading", ...titles), this.scroller);
    this.scroller.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(this.scroller);
  }

  set(items) {
    this.items = items;
    this.spacer.style.height = `${items.length * Rows.HEIGHT}px`;
    this.draw();
  }

  reveal(index) {
    const { scrollTop, clientHeight } = this.scroller;
    const top = index * Rows.HEIGHT;
    if (top < scrollTop || top + Rows.HEIGHT > scrollTop + clientHeight) {
      this.scroller.scrollTop = top - clientHeight / 2;
    }
    this.draw();
  }

  draw() {
    const first = Math.floor(this.scroller.scrollTop / Rows.HEIGHT);
    const count = Math.ceil(this.scroller.clientHeight / Rows.HEIGHT) + 1;
    const rows = this.items.slice(first, first + count);
    this.shown.style.transform = `translateY(${first * Rows.HEIGHT}px)`;
    this.shown.replaceChildren(...rows.map((item, index) => this.build(item, first + index)));
  }
}
