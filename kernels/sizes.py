"""Sizes that kernels and tilings share."""

ALIGNMENT = 32  # elements: 32 bytes even of int8
L1_BYTES = 448 * 1024  # of 512 KB; fuller tiles spill
L1_BYTES_IN_ONE_LOAD = 496 * 1024  # for operands that no next tile follows
MAX_TILE_COLUMNS = 8192  # one fp32 row and its temporaries fit the vector buffer
VECTOR_ELEMENTS = 12 * 1024  # fp32 elements of a tile whose temporaries still fit the vector buffer
SORT_ELEMENTS = 6 * 1024  # the same for a sort, which needs four times its tile
MX_TILE_COLUMNS = 1024  # their scales fill 32 bytes
MAX_REDUCTION_ROWS = 128  # the chip allows 255
# PyPTO 0.2.0 gives a gather no address for part of an index tile from its own loop body. So the index and the gather
# both have tiles of this many rows, the fewest that fill 32 bytes.
GATHER_ROWS = 8
MOST_LISTED_ROWS = 8192  # sorted rows whose tokens a plan can list in one vector tile
COMBINE_BLOCK = 32  # tokens whose routed results are added up in one loop trip
SORTED_ROWS = 4096  # rows of the grouped matmul that one task sorts by token. The chip sorts less than 22 KB
SEARCHED_TOKENS = 256  # tokens whose rows one task looks for among those
SUMMED_SLOTS = 8  # rows of each token that one loop trip adds up
WIDENED_ELEMENTS = 3 << 20  # of a weight in one loop trip. PyPTO compiles each tile of a trip, which takes time


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def tile_columns(width: int, most: int = MAX_TILE_COLUMNS) -> int:
    """Columns of a vector tile that covers `width` in as few equal parts as fit."""
    return round_up(ceil_div(width, ceil_div(width, most)), ALIGNMENT)


def widened_rows(height: int, width: int) -> int:
    """Rows of a strip that covers an 8-bit weight in as few equal loop trips as fit."""
    return min(round_up(ceil_div(height, ceil_div(height * width, WIDENED_ELEMENTS)), ALIGNMENT), height)


def mx_tile(rows: int, width: int) -> tuple[int, int]:
    """A vector tile that quantises to MXFP8.

    PyPTO pads a row's scales to 32 bytes, and some pto headers write them without that padding. The two agree if a
    tile has one row, or a multiple of 1,024 columns.
    """
    if width % MX_TILE_COLUMNS:
        return 1, round_up(ceil_div(width, ceil_div(width, 4 * MX_TILE_COLUMNS)), 64)
    return rows, MX_TILE_COLUMNS * min(width // MX_TILE_COLUMNS, max(8 // rows, 1))


def fits_l1(m: int, x_depth: int, n: int, k: int, item_bytes: int, room: int = L1_BYTES) -> bool:
    """Whether an [m, x_depth] tile and a [k, n] one fit together. The cube pads 8-bit rows to 32, and others to 16."""
    return (round_up(m, ALIGNMENT if item_bytes == 1 else 16) * x_depth + n * k) * item_bytes <= room
