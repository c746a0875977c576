// Reads a saved photo's capture time and position from its EXIF data (CIPA DC-008).

const HEADER_BYTES = 256 * 1024;
const [EXIF_IFD, GPS_IFD] = [0x8769, 0x8825];
const [DATE_TIME_ORIGINAL, OFFSET_TIME_ORIGINAL] = [0x9003, 0x9011];
const [LATITUDE_REF, LATITUDE, LONGITUDE_REF, LONGITUDE] = [1, 2, 3, 4];

// A single-byte encoding, so that string indices are byte offsets.
const decodeText = (bytes) => new TextDecoder("latin1").decode(bytes);

function parseExif(buffer) {
  const match = /Exif\0\0(II|MM)/.exec(decodeText(buffer));
  if (!match) return {};
  const view = new DataView(buffer, match.index + 6);
  const readUint16 = (offset) => view.getUint16(offset, match[1] === "II");
  const readUint32 = (offset) => view.getUint32(offset, match[1] === "II");

  /** Maps each tag of the IFD at `offset` to the offset of its value field. */
  function readDirectory(offset) {
    const length = offset ? readUint16(offset) : 0;
    const entries = Array.from({ length }, (_, index) => offset + 2 + 12 * index);
    return new Map(entries.map((entry) => [readUint16(entry), entry + 8]));
  }

  function readString(field) {
    if (!field) return "";
    const length = readUint32(field - 4);
    const start = view.byteOffset + (length > 4 ? readUint32(field) : field);
    return decodeText(buffer.slice(start, start + length)).replaceAll("\0", "");
  }

  function readDegrees(field, referenceField) {
    if (!field) return Number.NaN;
    const [degrees, minutes, seconds] = [0, 8, 16]
      .map((offset) => readUint32(field) + offset)
      .map((offset) => readUint32(offset) / readUint32(offset + 4));
    const sign = /[SW]/.test(readString(referenceField)) ? -1 : 1;
    return sign * (degrees + minutes / 60 + seconds / 3600);
  }

  const root = readDirectory(readUint32(4));
  const [exif, gps] = [EXIF_IFD, GPS_IFD].map((tag) =>
    readDirectory(root.has(tag) && readUint32(root.get(tag))),
  );
  const timestamp = readString(exif.get(DATE_TIME_ORIGINAL)).replace(/:(\d\d):(\d\d) /, "-$1-$2T");
  // Without a UTC offset, the timestamp is parsed in the device's time zone.
  const utcOffset = readString(exif.get(OFFSET_TIME_ORIGINAL)).match(/[+-]\d\d:\d\d/) ?? "";
  const latitude = readDegrees(gps.get(LATITUDE), gps.get(LATITUDE_REF));
  const longitude = readDegrees(gps.get(LONGITUDE), gps.get(LONGITUDE_REF));
  // A device without a GPS fix writes 0 or the rational 0/0.
  const hasPosition = Math.abs(latitude) + Math.abs(longitude) > 0;
  return {
    time: timestamp && Date.parse(timestamp.trim() + utcOffset),
    position: hasPosition ? { latitude, longitude } : undefined,
  };
}

/** Returns `{time, position}`. Without a valid EXIF time, `time` is the file's modification time. */
export async function readCaptureMetadata(file) {
  const header = file.slice(0, HEADER_BYTES).arrayBuffer();
  const { time, position } = await header.then(parseExif).catch(() => ({}));
  return { time: time || file.lastModified, position };
}
