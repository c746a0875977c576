"""Removes metadata from JPEG and PNG files without decoding them, so their pixels are unchanged.

Pillow can only re-encode. Both functions keep an allowlist of the parts that hold pixel data.
"""

import re

PNG_SIGNATURE, _JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_PIXEL_CHUNKS = frozenset({b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"})
# ITU-T T.81, table B.1: frame headers and entropy tables, then SOS, DQT, DNL and DRI.
_JPEG_PIXEL_MARKERS = frozenset({*range(0xC0, 0xD0), 0xDA, 0xDB, 0xDC, 0xDD})
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
# Inside a scan, 0xFF is followed only by a stuffed zero or a restart marker.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# The fixed-length JFIF (without a thumbnail) and Adobe headers, which declare the colour space.
_JPEG_COLOR_HEADERS = (b"\xff\xe0\x00\x10JFIF\x00", b"\xff\xee\x00\x0eAdobe")


def strip_metadata(data: bytes) -> bytes | None:
    """Return the file without metadata or trailers, or None if it is not a complete JPEG or PNG.

    The EXIF orientation and the ICC profile are removed too.
    """
    if data.startswith(_JPEG_SIGNATURE):
        return _strip_jpeg(data)
    return _strip_png(data) if data.startswith(PNG_SIGNATURE) else None


def _strip_jpeg(data: bytes) -> bytes | None:
    parts, offset, is_in_scan = [_JPEG_SIGNATURE], len(_JPEG_SIGNATURE), False
    while match := _JPEG_MARKER.search(data, offset):
        start, marker = match.start(), match[0][1]
        if is_in_scan:
            parts.append(data[offset:start])
        if marker == _END_OF_IMAGE:
            return b"".join([*parts, match[0]])
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        segment, is_in_scan = data[start:offset], marker == _START_OF_SCAN
        if marker in _JPEG_PIXEL_MARKERS or segment.startswith(_JPEG_COLOR_HEADERS):
            parts.append(segment)
    return None


def _strip_png(data: bytes) -> bytes | None:
    parts, offset = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while offset < len(data):
        # A chunk is a 4-byte length, a 4-byte type, the payload and a 4-byte CRC.
        end = offset + 12 + int.from_bytes(data[offset : offset + 4])
        chunk_type = data[offset + 4 : offset + 8]
        if chunk_type in _PNG_PIXEL_CHUNKS:
            parts.append(data[offset:end])
        if chunk_type == b"IEND":
            return b"".join(parts)
        offset = end
    return None
