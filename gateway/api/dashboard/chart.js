// Stacked areas over the last minutes, drawn at the size that the figure has now.

import { html, svg } from "./elements.js";

export function chart(figure, { title, layers, format, least }, { span, points }) {
  const legend = layers.map(({ label, tone }) => html("span", `key ${tone}`, label));
  const plot = svg("svg", { role: "img", "aria-label": title });
  figure.replaceChildren(html("figcaption", "", html("h2", "", title), ...legend), plot);

  const { width, height } = plot.getBoundingClientRect();
  const em = parseFloat(getComputedStyle(plot).fontSize);
  const [left, bottom] = [4.2 * em, height - 1.6 * em];
  const stacked = (point, count) =>
    layers.slice(0, count).reduce((sum, { field }) => sum + (point[field] ?? 0), 0);
  const top = roundUp(Math.max(least, ...points.map((point) => stacked(point, layers.length))));
  // A gateway that has just started fills the width sooner.
  const shown = Math.min(span, Math.max(60, Math.ceil((points[0]?.ago ?? 0) / 60) * 60));
  const x = (ago) => width - (ago / shown) * (width - left);
  const y = (value) => bottom - (value / top) * (bottom - 0.6 * em);

  for (const value of [0, top / 2, top]) {
    plot.append(
      svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: left - em / 2, y: y(value) + em / 3, "text-anchor": "end" }, format(value)),
    );
  }
  for (let ago = 0; ago <= shown; ago += 60) {
    const place = { x: x(ago), y: height - 2, "text-anchor": ago ? "middle" : "end" };
    plot.append(svg("text", place, ago ? `−${ago / 60} min` : "now"));
  }
  layers.forEach(({ tone }, index) => {
    const edge = (count) => points.map((point) => `${x(point.ago)},${y(stacked(point, count))}`);
    const outline = [...edge(index + 1), ...edge(index).reverse()].join(" ");
    plot.append(svg("polygon", { class: tone, points: outline }));
  });
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.6, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}
