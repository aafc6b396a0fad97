"""A tool gets the types that its hints declare, through the schema that transformers makes of them."""

from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from nibble.data.arguments import typed_arguments
from nibble.errors import Refusal


def book(
    seats: int,
    deck: bool = False,
    price: float = 0,
    name: str = "",
    ages: list[int] | None = None,
    side: Literal["port", "aft"] = "aft",
    code: int | str = 0,
    extras: dict[str, bool] | None = None,
    place: tuple[int, str] = (0, ""),
    note: Any = None,
):
    """Books.

    Args:
        seats: A.
        deck: B.
        price: C.
        name: D.
        ages: E.
        side: F.
        code: G.
        extras: H.
        place: I.
        note: J.
    """


def typed(**arguments):
    return typed_arguments({"seats": 1} | arguments, get_json_schema(book))


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        *(("seats", given, 7) for given in (7, "7", " 7 ", 7.0)),
        *(("deck", given, False) for given in (False, "FALSE", "false")),
        ("price", 2, 2.0),
        ("price", "2.5", 2.5),
        ("name", 7, "7"),
        ("name", "null", "null"),
        ("ages", "[1, '2']", [1, 2]),
        ("ages", None, None),
        ("code", "7", "7"),
        ("code", 7, 7),
        ("extras", {"meal": "True"}, {"meal": True}),
        ("place", ["3", 4], [3, "4"]),
        ("note", "7", "7"),
    ],
)
def test_what_has_one_meaning_is_converted(name, given, expected):
    assert repr(typed(**{name: given})[name]) == repr(expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(({"seats": given}, "seats must be of type integer") for given in ("", "two", 2.5, True, None, [1])),
        *(({"deck": given}, "deck must be of type boolean") for given in ("no way", 1, "")),
        ({"price": "NaN"}, "price must be of type .*number"),
        ({"name": ["a"]}, "name must be of type string"),
        ({"ages": [1, "x"]}, r"ages\[1\] must be of type integer, not 'x'"),
        ({"side": "bow"}, "one of 'port', 'aft'"),
        ({"place": [1]}, "must have 2 items"),
    ],
)
def test_anything_else_is_an_error_for_the_model(arguments, cause):
    with pytest.raises(Refusal, match=cause):
        typed(**arguments)
