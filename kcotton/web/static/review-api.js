// The labelling page's HTTP client.

const TIMEOUT_MS = 60_000;
const DEVICE_KEY = "kcotton-review-device";

/** A failed request. After a conflict over a photo, `card` is that photo's current state. */
export class RequestError extends Error {
  constructor(message, status = 0, card = null) {
    super(message);
    this.isConflict = status === 409;
    this.card = card;
  }
}

// crypto.randomUUID is unavailable over plain HTTP, which a phone on the local network uses.
const createId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

function getDeviceId() {
  try {
    localStorage[DEVICE_KEY] ??= createId();
    return localStorage[DEVICE_KEY];
  } catch {
    // Storage is blocked, so the undo history lasts until the page is reloaded.
    return createId();
  }
}

const device = getDeviceId();
// The last POST that did not succeed. The server may have applied it, so a retry reuses its id.
let pendingRequest = null;

/** Returns the response's body as `bodyType`, or throws a `RequestError` that names the cause. */
async function sendRequest(url, bodyType, options = {}) {
  let response;
  try {
    response = await fetch(url, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.ok) return await response[bodyType]();
  } catch {
    throw new RequestError(
      "kcotton does not answer. Start it again and repeat this step; earlier decisions are safe.",
    );
  }
  const { detail, card } = await response.json().catch(() => ({}));
  const fallback = `kcotton failed with error ${response.status}. Its terminal may say why.`;
  throw new RequestError(typeof detail === "string" ? detail : fallback, response.status, card);
}

export function getJson(path, parameters = {}) {
  const entries = Object.entries({ device, ...parameters }).filter(([, value]) => value);
  return sendRequest(`api/${path}?${new URLSearchParams(entries)}`, "json");
}

export async function postJson(path, body) {
  const key = JSON.stringify([path, body]);
  if (pendingRequest?.key !== key) pendingRequest = { key, id: createId() };
  const requestId = path === "undo" ? undefined : pendingRequest.id;
  const result = await sendRequest(`api/${path}`, "json", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, device, request_id: requestId }),
  });
  pendingRequest = null;
  return result;
}

export const getPhotoBlob = (id) => sendRequest(`api/photo/${id}`, "blob");
export const getThumbnailUrl = (id) => `api/photo/${id}?thumbnail=true`;
