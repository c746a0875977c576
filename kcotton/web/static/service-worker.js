// Keeps the installed page working offline.
const CACHE = `kcotton ${self.registration.scope}`;
const FILES = ["index.html", "manifest.json", "icon-192.png", "icon-512.png"];

async function cacheFiles() {
  const cache = await caches.open(CACHE);
  await cache.addAll(FILES.map((file) => new Request(file, { cache: "no-cache" })));
  await self.skipWaiting();
}

async function handleRequest(request) {
  const isDirectory = request.url.split("?")[0] === self.registration.scope;
  const cache = await caches.open(CACHE);
  const cached = await cache.match(isDirectory ? "index.html" : request, { ignoreSearch: true });
  // Some hosts redirect index.html to its directory, and navigation rejects such a response.
  return cached ? new Response(cached.body, cached) : fetch(request);
}

self.addEventListener("install", (event) => event.waitUntil(cacheFiles()));
self.addEventListener("activate", (event) => event.waitUntil(self.clients.claim()));
self.addEventListener("fetch", (event) => event.respondWith(handleRequest(event.request)));
