"""What lies ahead of Mario, read from the game's RAM and put into words.

A word is a field and its value, such as `pit:3`. Distances and heights are in tiles of 16 pixels.
"""

from collections.abc import Iterable

TILE = 16
SIGHT = 9  # Tiles from Mario to the right edge of the screen, when he runs.
ROWS = 13
GROUND_ROW = 11
TALLEST = 4  # Of what a leap clears.
NOTHING = "-"

TILES = 0x500  # Two screens of 13 rows by 16 columns, which the level scrolls through.
NOT_SOLID = frozenset({0x00, 0x24, 0x25, 0x26, 0x5F, 0x60, 0xC2, 0xC3})  # Air, poles, hidden blocks, coins.
ENEMY_SLOTS = 5
HARMFUL = frozenset({*range(0x15), 0x2D, 0x33})  # The others are lifts, flags, springs and the like.
STOMPED, DEFEATED = 4, 0x20

_DISTANCES = (NOTHING, *map(str, range(SIGHT)))
_ENEMIES = (*_DISTANCES, *(f"{tiles}{side}" for side in ("up", "down") for tiles in range(SIGHT)))
FIELDS = {
    "speed": tuple("0123"),
    "wall": _DISTANCES,
    "height": (NOTHING, *map(str, range(1, TALLEST + 1))),
    "edge": _DISTANCES,
    "pit": _DISTANCES,
    "roof": _DISTANCES,
    "enemy": _ENEMIES,
    "next": _ENEMIES,
}
"""Every value that each field can have."""


def describe(ram: bytes) -> str:
    x, floor = ram[0x6D] << 8 | ram[0x86], ram[0xCE] // TILE
    columns = [_solid_rows(ram, (x + 12) // TILE + 1 + ahead) for ahead in range(SIGHT)]
    wall = _first(floor - 1 in rows for rows in columns)
    height = None
    if wall is not None:
        height = _first(floor - 1 - up not in columns[wall] for up in range(TALLEST)) or TALLEST
    enemy, following, *_ = *_enemies(ram, x), None, None
    values = {
        "speed": 0 if ram[0x57] >= 0x80 else min(ram[0x57] // 14, 3),  # Signed, and 48 at a full run.
        "wall": wall,
        "height": height,
        "edge": _first(floor not in rows for rows in columns),
        "pit": _first(max(rows, default=-1) < floor for rows in columns),
        "roof": _first(
            floor - 1 not in rows and any(floor - up in rows for up in (2, 3, 4)) for rows in columns
        ),
        "enemy": enemy,
        "next": following,
    }
    return " ".join(f"{field}:{NOTHING if value is None else value}" for field, value in values.items())


def is_in_the_air(ram: bytes) -> bool:
    return ram[0x1D] in (1, 2)  # Jumping, or falling.


def _solid_rows(ram: bytes, column: int) -> set[int]:
    screen, offset = divmod(column % 32, 16)
    top = TILES + screen * ROWS * 16 + offset
    return {row for row, tile in enumerate(ram[top : top + ROWS * 16 : 16]) if tile not in NOT_SOLID}


def _enemies(ram: bytes, x: int) -> list[str]:
    """Nearest first, and marked if they are above or below Mario."""
    found = []
    for slot in range(ENEMY_SLOTS):
        state = ram[0x1E + slot]
        is_alive = (
            ram[0x0F + slot] == 1 and not state & DEFEATED and (ram[0x16 + slot], state) != (6, STOMPED)
        )
        ahead = (ram[0x6E + slot] << 8 | ram[0x87 + slot]) - x
        if is_alive and ram[0x16 + slot] in HARMFUL and 0 <= ahead < SIGHT * TILE:
            lower = ram[0xCF + slot] - 8 - ram[0xCE]  # An enemy's y is 8 more than Mario's on the same floor.
            found.append((ahead, "down" if lower > TILE else "up" if lower < -TILE else ""))
    return [f"{ahead // TILE}{side}" for ahead, side in sorted(found)]


def _first(flags: Iterable[bool]) -> int | None:
    return next((index for index, flag in enumerate(flags) if flag), None)
