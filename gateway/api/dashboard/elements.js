// The only way onto the page. Strings become text nodes, so a name can never become markup.

export function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function meter(share, tone) {
  const fill = html("i", tone);
  fill.style.width = `${Math.min(share ?? 0, 1) * 100}%`;
  return html("span", "meter", fill);
}

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));

export const number = orDash((n) => (n >= 1000 ? Math.round(n).toLocaleString("en") : digits.format(n)));
export const rate = orDash((n) => `${number(Number(n.toFixed(2)))}/s`);
export const percent = orDash((share) => `${Number((share * 100).toFixed(1))}%`);
export const duration = orDash((s) => (s < 1 ? `${number(s * 1000)} ms` : `${number(s)} s`));
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
