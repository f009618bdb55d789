"""What the viewer is sent."""

import json
import struct
import zlib


def _parts(packet):
    size, sent, _ = struct.unpack_from("<III", packet)
    text = packet[12 : 12 + sent]
    return text if sent == size else zlib.decompress(text), zlib.decompress(packet[12 + sent :])


def header(packet):
    return json.loads(_parts(packet)[0])


def inflated(packet):
    return b"".join(_parts(packet))
