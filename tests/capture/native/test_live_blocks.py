"""Finding the block that an address lies in."""

import random

import cudaviz
from cudaviz.capture import _native

BASE, SIZE = 1 << 40, 4096


def test_young_and_old_blocks_are_found_until_they_are_freed():
    pool, chance, live = _native.pool_id("custom"), random.Random(0), set()
    places = range(BASE, BASE + 120 * SIZE, 2 * SIZE)
    with cudaviz.record():
        for address in chance.choices(places, k=600):
            # A block may also go unheard, and another take its place.
            if address in live and chance.random() < 0.8:
                _native.note_block_free(address)
                live.remove(address)
            else:
                _native.note_block(pool, address, SIZE, 0)
                live.add(address)
            for offset, inside in ((0, live), (SIZE - 1, live), (SIZE, set())):
                assert {at for at in places if _native.is_in_block(at + offset)} == inside
