"""What a worker tells the client."""

import io

import msgspec

from cudaviz.formats import container
from cudaviz.live.clocks import Offset
from cudaviz.trace.tables import Tables


class Message(msgspec.Struct, frozen=True):
    """`sender` is unique to a process. `clock` leads from its clock to the scheduler's."""

    sender: str
    name: str
    address: str
    clock: Offset
    # Each as `pack` makes it.
    batches: list[bytes] = []
    last: bool = False
    # Why the worker could not record.
    failure: str | None = None
    # The text of a failed assertion that no task raised.
    unseen_assertion: str | None = None


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(content: bytes) -> Message:
    return msgspec.msgpack.decode(content, type=Message)


def pack(batch: Tables) -> bytes:
    file = io.BytesIO()
    container.write(batch, file)
    return file.getvalue()


def unpack(content: bytes, sender: str) -> Tables:
    return container.read(io.BytesIO(content), f"A batch from {sender}")
