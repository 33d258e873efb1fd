"use strict";
// Everything from a run goes in as text nodes, never as markup.

const KERNELS_AT_A_TIME = 12;
const LONGEST_COLOURED = 40000;
const TOKENS = new RegExp(
  [
    /(^\s*\/\/.*|(?<!\S)# .*)/,
    /\b(def|for|in|if|else|return|import|from|auto|const|void|extern|ROOT)\b/,
    /((?<![\w.%-])\d[\w.]*)/,
    /\b([A-Za-z_][\w-]*)(?=\()/,
  ].map((pattern) => pattern.source).join("|"),
  "gm",
);
const TOKEN_CLASSES = ["comment", "keyword", "number", "call"];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function coloured(code) {
  if (code.length > LONGEST_COLOURED) return [code];
  const parts = [];
  let end = 0;
  for (const token of code.matchAll(TOKENS)) {
    const className = TOKEN_CLASSES[token.slice(1).findIndex(Boolean)];
    parts.push(code.slice(end, token.index), element("span", className, token[0]));
    end = token.index + token[0].length;
  }
  return [...parts, code.slice(end)];
}

// A page that is served over plain HTTP has no clipboard, and there the code is selected instead.
function withCopyButton(code) {
  const button = element("button", "copy", "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => { button.textContent = "Copy"; }, 1500);
  });
  const frame = element("div", "code", button);
  code.replaceWith(frame);
  frame.append(code);
  return frame;
}

// Without Inductor's preamble or XLA's metadata.
function brief(code) {
  const start = Math.max(0, code.indexOf("@triton.jit"));
  return code.slice(start).replace(/, metadata=\{[^}\n]*\}/g, "");
}

function kernelCard(kernel, files) {
  const card = element("div", "kernel", element("h5", "", kernel.name), element("p", "", kernel.facts));
  const views = kernel.files.map(([stage, name]) => [stage, files[name]]);
  if (!views.length) return card;
  const [stage, whole] = views[0];
  if (brief(whole) !== whole) views.splice(0, 1, [stage, brief(whole)], [`${stage}, in full`, whole]);
  const code = element("pre", "", ...coloured(views[0][1]));
  code.tabIndex = 0;
  if (views.length > 1) {
    const choice = element("select", "", ...views.map(([label]) => new Option(label)));
    choice.setAttribute("aria-label", `Which code of ${kernel.name}`);
    choice.addEventListener("change", () => {
      code.replaceChildren(...coloured(views[choice.selectedIndex][1]));
    });
    card.append(choice);
  }
  card.append(withCopyButton(code));
  return card;
}

function pathColumn(path, positions) {
  const count = `${positions.length || "no"} kernel${positions.length === 1 ? "" : "s"}`;
  const heading = element("h4", "", path.name, " ", element("small", "", count));
  const cards = element("div", "cards");
  const more = element("button", "more");
  const addCards = () => {
    const next = positions.slice(cards.children.length, cards.children.length + KERNELS_AT_A_TIME);
    cards.append(...next.map((position) => kernelCard(path.kernels[position], path.files)));
    more.textContent = `Show more (${positions.length - cards.children.length} left)`;
    more.hidden = cards.children.length === positions.length;
  };
  more.addEventListener("click", addCards);
  addCards();
  const hasCode = positions.some((position) => path.kernels[position].files.length);
  return element("div", hasCode ? "path has-code" : "path", heading, cards, more);
}

// The address holds each map's line, so that a reload or a link comes back to it.
function remembered(number) {
  const found = new URLSearchParams(location.hash.slice(1)).get(`line${number}`);
  return found && Number(found);
}

function remember(number, line) {
  const state = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
  state.set(`line${number}`, line);
  history.replaceState(null, "", `#${state}`);
}

function wire(map, number) {
  const data = JSON.parse(map.querySelector("script").textContent);
  const buttons = [...map.querySelectorAll(".map button")];
  const body = map.querySelector(".map tbody");
  const [chosen, kernels] = [map.querySelector(".chosen"), map.querySelector(".kernels")];
  const earlier = remembered(number);
  let current = buttons[earlier] ? earlier : data.first;

  function choose(index) {
    for (const [at, isChosen] of [[current, false], [index, true]]) {
      buttons[at].setAttribute("aria-pressed", isChosen);
      buttons[at].tabIndex = isChosen ? 0 : -1;
      body.rows[at].classList.toggle("is-chosen", isChosen);
    }
    current = index;
    // A shorter page would be scrolled up by the browser.
    kernels.style.minHeight = `${Math.min(kernels.offsetHeight, innerHeight)}px`;
    chosen.replaceChildren(...buttons[index].cloneNode(true).childNodes);
    kernels.replaceChildren(...data.paths.map((path, at) => pathColumn(path, data.lines[index][at])));
  }

  // Scrolls the map alone, and never the page.
  function bringIntoMap() {
    const frame = map.querySelector(".map");
    const [outer, row] = [frame, body.rows[current]].map((part) => part.getBoundingClientRect());
    const top = outer.top + frame.querySelector("thead").offsetHeight;
    frame.scrollTop += Math.min(row.top - top, 0) + Math.max(row.bottom - outer.bottom, 0);
  }

  body.addEventListener("click", (event) => {
    const row = event.target.closest("tr");
    if (!row) return;
    choose(row.sectionRowIndex);
    buttons[current].focus({ preventScroll: true });
    remember(number, current);
  });
  body.addEventListener("keydown", (event) => {
    const moves = { ArrowUp: current - 1, ArrowDown: current + 1, Home: 0, End: buttons.length - 1 };
    if (!buttons[moves[event.key]]) return;
    event.preventDefault();
    choose(moves[event.key]);
    buttons[current].focus({ preventScroll: true });
    remember(number, current);
    bringIntoMap();
  });
  for (const box of map.querySelectorAll(".views input")) {
    const apply = () => map.classList.toggle(box.value, box.checked);
    box.addEventListener("change", apply);
    apply();
  }
  if (!buttons.length) return;
  choose(current);
  bringIntoMap();
}

document.querySelectorAll("pre").forEach(withCopyButton);
document.querySelectorAll(".fusion").forEach(wire);
