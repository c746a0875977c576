// Makes a hosted copy of the offline page installable.
import { createElement } from "./dom.js";

export function registerServiceWorker() {
  if (!location.protocol.startsWith("http") || !navigator.serviceWorker) return;
  document.head.append(
    createElement("link", { rel: "manifest", href: "manifest.json" }),
    createElement("link", { rel: "apple-touch-icon", href: "icon-192.png" }),
  );
  navigator.serviceWorker.register("service-worker.js").catch(console.error);
}
