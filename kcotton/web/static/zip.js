// Writes a zip file without compression, since JPEG photos do not shrink. PKWARE's APPNOTE 4.3.

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  let value = byte;
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});
// 1 January 1980, the format's first day. The table holds the real times.
const DATE = 0x21;

function computeCrc32(bytes) {
  let crc = ~0;
  for (let index = 0; index < bytes.length; index++) {
    crc = CRC_TABLE[(crc ^ bytes[index]) & 255] ^ (crc >>> 8);
  }
  return ~crc;
}

const encodeUint16 = (value) => [value & 255, (value >>> 8) & 255];
const encodeUint32 = (value) => [...encodeUint16(value), ...encodeUint16(value >>> 16)];
const createZeros = (count) => new Array(count).fill(0);
const concatenateBytes = (...fields) => new Uint8Array(fields.flat());

/** `files` are pairs of an ASCII name and a blob. */
export async function createZip(files) {
  const parts = [];
  const directory = [];
  let offset = 0;
  for (const [name, blob] of files) {
    const crc = computeCrc32(new Uint8Array(await blob.arrayBuffer()));
    const sizes = [
      encodeUint32(blob.size),
      encodeUint32(blob.size),
      encodeUint16(name.length),
      encodeUint16(0),
    ];
    const commonFields = [
      encodeUint16(20),
      createZeros(6),
      encodeUint16(DATE),
      encodeUint32(crc),
      ...sizes,
    ].flat();
    const header = new Blob([concatenateBytes(encodeUint32(0x04034b50), commonFields), name]);
    directory.push(
      concatenateBytes(
        encodeUint32(0x02014b50),
        encodeUint16(20),
        commonFields,
        createZeros(10),
        encodeUint32(offset),
      ),
      name,
    );
    parts.push(header, blob);
    offset += header.size + blob.size;
  }
  const centralDirectory = new Blob(directory);
  const count = encodeUint16(files.length);
  const end = concatenateBytes(
    encodeUint32(0x06054b50),
    createZeros(4),
    count,
    count,
    encodeUint32(centralDirectory.size),
    encodeUint32(offset),
    encodeUint16(0),
  );
  return new Blob([...parts, centralDirectory, end], { type: "application/zip" });
}
