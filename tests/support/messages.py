"""What the viewer is sent."""

import json
import struct
import zlib


def header(message):
    size, _ = struct.unpack_from("<II", message)
    return json.loads(zlib.decompress(message[8:])[:size])
