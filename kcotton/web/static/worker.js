// The worker's entry point. It is a classic script, because LiteRT.js calls `importScripts`.
const handlersModule = import("./worker-handlers.js");

self.onmessage = async ({ data: { name, parameters }, ports: [port] }) => {
  try {
    const handlers = await handlersModule;
    port.postMessage({ result: await handlers[name](...parameters) });
  } catch (error) {
    port.postMessage({ error: `${name} failed: ${error}` });
  }
};
