// The context size over events, against the limit.

const MARGIN = { left: 44, right: 12, top: 10, bottom: 22 };
const FAR = 8;

/** Round whole numbers from 0 to `top`, about four of them. */
function ticks(top) {
  const unit = 10 ** Math.max(0, Math.floor(Math.log10(top / 4)));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((size) => top / size <= 5);
  return Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
}

class Plot {
  constructor(node, onPick) {
    this.node = node;
    this.points = [];
    this.position = 0;
    this.cursor = svg("line", { class: "cursor", y1: MARGIN.top });
    new ResizeObserver(() => this.draw()).observe(node);
    node.onpointerdown = node.onpointermove = (event) => {
      if (event.buttons !== 1 || !this.points.length) return;
      const x = event.clientX - node.getBoundingClientRect().left - MARGIN.left;
      onPick(Math.round((x / this.width) * this.last));
    };
  }

  /** Each point is [event, tokens, limit]. */
  set(points) {
    this.points = points;
    this.draw();
  }

  mark(position) {
    this.position = position;
    if (this.x) fill(this.cursor, { x1: this.x(position), x2: this.x(position) }, []);
  }

  draw() {
    const { node, points } = this;
    const bounds = node.getBoundingClientRect();
    if (!points.length || !bounds.width) return node.replaceChildren();
    const bottom = bounds.height - MARGIN.bottom;
    const highest = (column) => Math.max(1, ...points.map((point) => point[column]));
    // A limit that is far away would flatten the line, so it is named and left off the scale.
    const far = Math.min(...points.map(([, , limit]) => limit)) > FAR * highest(1);
    const top = far ? 1.3 * highest(1) : 1.12 * Math.max(highest(1), highest(2));
    this.width = bounds.width - MARGIN.left - MARGIN.right;
    this.last = Math.max(1, points.at(-1)[0]);
    const x = (this.x = (event) => MARGIN.left + (event / this.last) * this.width);
    const y = (tokens) => bottom - (tokens / top) * (bottom - MARGIN.top);
    const line = (column) => `M${points.map((it) => [x(it[0]), y(it[column])]).join("L")}`;
    const [left, right, limit] = [x(0), x(this.last), points.at(-1)[2]];
    const label = `limit ${number(limit)}${far ? ", far above" : ""}`;
    node.replaceChildren(
      ...ticks(top).flatMap((tokens) => [
        svg("line", { class: "grid", x1: left, x2: right, y1: y(tokens), y2: y(tokens) }),
        svg("text", { class: "end", x: left - 6, y: y(tokens) + 4 }, compact(tokens)),
      ]),
      ...ticks(this.last).map((event) => svg("text", { x: x(event), y: bottom + 16 }, compact(event))),
      svg("path", { class: "area", d: `${line(1)}V${bottom}H${left}Z` }),
      svg("path", { class: "size", d: line(1) }),
      ...(far ? [] : [svg("path", { class: "limit", d: line(2) })]),
      svg("text", { class: "limit", x: left + 4, y: far ? MARGIN.top + 4 : y(limit) - 5 }, label),
      fill(this.cursor, { y2: bottom }, []),
    );
    this.mark(this.position);
  }
}
