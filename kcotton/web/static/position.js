// The device's position.

/** Whether the browser denies geolocation without a prompt, as for Android's `content:` URLs. */
export const isGeolocationBlocked = () => !isSecureContext || location.protocol === "content:";

export function getPosition() {
  return new Promise((resolve, reject) => {
    navigator.geolocation.getCurrentPosition(
      ({ coords: { latitude, longitude } }) => resolve({ latitude, longitude }),
      reject,
      { enableHighAccuracy: true, timeout: 60_000 },
    );
  });
}
