"""The same properties run seeded and quick, or, with NIBBLE_FUZZ_EXAMPLES=N, on N fresh examples each."""

import copy
import faulthandler
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nibble.errors import Refusal

EXAMPLES = int(os.environ.get("NIBBLE_FUZZ_EXAMPLES", 0))
HANG_SECONDS = 60

ODD = [None, True, 0, -1, 1, 3, 0.5, 10**9, 2**64, 10**400, float("nan"), float("inf"), "", "1", "a\nb", "\0"]
VALUES = st.sampled_from([*ODD, [], {}, [[]], [0], [None, "a"], [2**64, 0], {"a": {}}]) | st.text(max_size=5)
PIECES = [
    *(bytes([byte]) for byte in b"\"',;\t\r\n\0[]{}:-&*!#\\ \xff\xe9"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"\\U99999999", b"1e999", b"9" * 5000, b"[" * 80, b"<<: "),
]
PLACES = st.integers(0, 9999)


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


class Fuzz:
    def check(self, *strategies):
        """Decorates a property, and runs it."""

        def run(property_):
            def timed(arguments):
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)
                try:
                    property_(*arguments)
                finally:
                    faulthandler.cancel_dump_traceback_later()

            chosen = settings(
                max_examples=EXAMPLES or 60,
                derandomize=not EXAMPLES,
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            )
            chosen(given(st.tuples(*strategies))(timed))()

        return run

    def changed(self, original):
        """A JSON value with a few parts removed, renamed, swapped for another of its parts or replaced."""

        def apply(edits):
            value = copy.deepcopy(original)
            for how, place, source, new in edits:
                if not (found := list(slots(value))):
                    break
                (holder, key), (other, other_key) = found[place % len(found)], found[source % len(found)]
                if how == "remove":
                    del holder[key]
                elif how == "rename" and isinstance(holder, dict):
                    holder[key[: source % (len(key) + 1)] + str(new)[:20]] = holder.pop(key)
                else:
                    holder[key] = copy.deepcopy(other[other_key] if how == "copy" else new)
            return value

        ways = st.sampled_from(["replace", "remove", "rename", "copy"])
        return st.lists(st.tuples(ways, PLACES, PLACES, VALUES), min_size=1, max_size=3).map(apply)

    def damaged(self, content):
        """Bytes with a few stretches overwritten."""

        def apply(edits):
            result = bytearray(content)
            for place, length, piece in edits:
                start = place % (len(result) + 1)
                result[start : start + (len(piece) if length is None else length)] = piece
            return bytes(result)

        pieces = st.sampled_from(PIECES) | st.binary(max_size=3)
        lengths = st.sampled_from([None, 0, 1, 8, 10_000])
        return st.lists(st.tuples(PLACES, lengths, pieces), min_size=1, max_size=3).map(apply)

    def read_or_refuse(self, read, *arguments):
        """None after a refusal. Any other exception fails the test."""
        try:
            return read(*arguments)
        except Refusal as refusal:
            assert str(refusal).strip()
            return None


@pytest.fixture
def fuzz():
    return Fuzz()
