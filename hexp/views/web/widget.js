// The widget's entry point. Requests go to the kernel, which also keeps the state, so that it survives a reload.
import { App } from "./app.js";

function render({ model, el: parent }) {
  const resolversByRequestId = new Map();

  function handleReply(reply) {
    resolversByRequestId.get(reply.requestId)?.(reply);
    resolversByRequestId.delete(reply.requestId);
  }

  function sendRequest(request) {
    return new Promise((resolve) => {
      // Every view of the widget receives every reply, so a counter would not be unique.
      const requestId = Math.random();
      resolversByRequestId.set(requestId, resolve);
      try {
        model.send({ ...request, requestId });
      } catch (error) {
        handleReply({ requestId, error: `The kernel cannot be reached (${error.message}). Run the cell again.` });
      }
    });
  }

  function saveState(state) {
    model.set("saved_state", JSON.stringify(state));
    model.save_changes();
  }

  model.on("msg:custom", handleReply);
  const app = new App(parent, JSON.parse(model.get("data")), { sendRequest, saveState, styleSheet: model.get("_css") });
  app.restore(JSON.parse(model.get("saved_state")));
  return () => model.off("msg:custom", handleReply);
}

export default { render };
