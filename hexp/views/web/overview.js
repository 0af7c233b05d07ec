// The behaviour of the overview, whose markup Python renders from overview.html.
import { awaitReply, createButton, createElement, createNotice, formatInteger, setChildren } from "./dom.js";

export class Overview {
  #onFilter;
  #measureDriver;
  #run = null;
  #measurementCount = 0;
  #tables = createElement("div", { onclick: (event) => this.#handleClick(event) });
  #comparison = createElement("p");
  #measurement = createElement("div", { class: "hexp-measurement", "aria-live": "polite" });

  /** `onFilter` receives the filters that a button stands for. `measureDriver` sends a driver's index to the kernel. */
  constructor({ onFilter, measureDriver, isOpen }) {
    this.#onFilter = onFilter;
    this.#measureDriver = measureDriver;
    this.isOpen = isOpen;
    this.element = createElement("div", {}, this.#tables, this.#comparison);
  }

  render({ run, besideRun, changes, filters }) {
    if (run !== this.#run) this.#showRun(run);
    const describeChanges = () => this.#describeChanges(run, besideRun, Object.values(changes));
    setChildren(this.#comparison, changes && describeChanges());
    for (const button of this.element.querySelectorAll("[data-filters]")) {
      const isActive = Object.entries(JSON.parse(button.dataset.filters)).every(
        ([name, value]) => filters[name] === value,
      );
      button.setAttribute("aria-pressed", isActive);
    }
  }

  #showRun(run) {
    const isOpen = this.#tables.querySelector("details")?.open ?? this.isOpen;
    this.#run = run;
    this.#measurementCount++;
    this.#tables.innerHTML = run.overview; // Python has escaped it.
    setChildren(this.#measurement);
    const details = this.#tables.querySelector("details");
    details.open = isOpen;
    details.append(this.#measurement);
  }

  #describeChanges(run, besideRun, changes) {
    const createCount = (change, description) => {
      const count = changes.filter((other) => other === change).length;
      const filters = { change };
      const attributes = { "data-filters": JSON.stringify(filters) };
      return [" ", createButton(`${formatInteger(count)} ${description}`, () => this.#onFilter(filters), attributes)];
    };
    const createName = ({ name }) => createElement("b", {}, createElement("bdi", {}, name));
    const hasGold = run.hasGold || besideRun.hasGold;
    const counts = hasGold
      ? [createCount("fixed", "fixed"), createCount("broken", "broken"), createCount("changed", "otherwise changed")]
      : createCount("changed", "changed");
    return ["Predictions of ", createName(run), ", compared with ", createName(besideRun), ":", counts];
  }

  #handleClick(event) {
    const dataset = event.target.closest("button")?.dataset ?? {};
    if (dataset.filters) this.#onFilter(JSON.parse(dataset.filters));
    if (dataset.measure) this.#measure(Number(dataset.measure));
  }

  async #measure(driverIndex) {
    const output = this.#measurement;
    const measurementId = ++this.#measurementCount;
    const isCurrent = () => measurementId === this.#measurementCount;
    const { label } = this.#run.drivers[driverIndex];
    setChildren(output, `Measuring “${label}” on ${formatInteger(this.#run.rows.length)} texts…`);
    output.scrollIntoView({ block: "nearest" });
    const reply = await awaitReply(this.#measureDriver(driverIndex), output, isCurrent);
    if (!reply || !isCurrent()) return;
    setChildren(
      output,
      this.#run.modelNotice && createNotice(this.#run.modelNotice),
      createElement("pre", {}, reply.summary),
    );
    output.scrollIntoView({ block: "nearest" });
  }
}
