"""Tasks that a small pretrained model learns in minutes. Their rows are the same under every seed."""

from collections.abc import Callable
from itertools import combinations, product
from random import Random
from typing import Literal

Rows = list[dict[str, str]]
Exercise = Literal["largest", "orders"]

GOODS = ("lamps", "chairs", "tables", "kettles", "clocks", "rugs", "shelves", "mirrors")
COUNTRIES = {
    "Bergen": "Norway",
    "Cusco": "Peru",
    "Luxor": "Egypt",
    "Hobart": "Australia",
    "Porto": "Portugal",
    "Turin": "Italy",
    "Kobe": "Japan",
    "Kumasi": "Ghana",
    "Graz": "Austria",
    "Pune": "India",
    "Gdansk": "Poland",
    "Recife": "Brazil",
}


def _triples() -> list[list[int]]:
    """No three numbers come twice, in any order, so what is held out is new."""
    random = Random("largest")
    return [random.sample(three, 3) for three in random.sample(list(combinations(range(10, 100), 3)), 2400)]


def _question(numbers: list[int]) -> str:
    return "Largest of {}, {}, {}?".format(*numbers)


def any_of_three() -> Rows:
    """The form of an answer and not the task, so that all that RL gains, it gains from the reward."""
    random = Random("any of three")
    return [{"prompt": _question(t), "completion": str(random.choice(t))} for t in _triples()[:400]]


def largest_of_three() -> Rows:
    return [{"prompt": _question(t), "answer": str(max(t))} for t in _triples()[400:]]


def orders() -> Rows:
    """The form is new to the model, but the country and the total have to come from what it knows."""
    every = list(product(range(2, 10), GOODS, range(11, 50), COUNTRIES))
    return [
        {
            "system": "File the order.",
            "prompt": f"Send {count} {goods} at {price} each to {city}.",
            "completion": f"country={COUNTRIES[city]}; item={goods}; total={count * price}",
        }
        for count, goods, price, city in Random("orders").sample(every, 128)
    ]


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(text.strip() == right) for text, right in zip(completions, answer, strict=True)]


ROWS: dict[tuple[str, str], Callable[[], Rows]] = {
    ("largest", "sft"): any_of_three,
    ("largest", "rl"): largest_of_three,
    ("orders", "sft"): orders,
}
"""By exercise and stage."""
REWARD = f"{__file__}:{correct.__name__}"
