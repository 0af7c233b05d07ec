// The report's entry point. Every reply is already in the page, and the state is in the URL's fragment.
import { App } from "./app.js";

const data = JSON.parse(document.getElementById("hexp-data").textContent);

function findDetail({ run, row, target }) {
  const { details } = data.runs[run].rows[row];
  return { detail: details.find((detail) => detail.target === target) ?? details[0] };
}

function writeStateToUrl({ state }) {
  const parameters = new URLSearchParams(Object.entries(state).filter(([, value]) => value !== ""));
  try {
    history.replaceState(null, "", `#${parameters}`);
  } catch {
    // A sandboxed frame has no history, and Safari limits the rate of changes. The page works without them.
  }
}

const app = new App(document.getElementById("hexp"), data, {
  sendRequest: findDetail,
  saveState: writeStateToUrl,
  styleSheet: document.getElementById("hexp-style").textContent,
});

function readStateFromUrl() {
  app.restore({ state: Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });
}

readStateFromUrl();
addEventListener("hashchange", readStateFromUrl);
