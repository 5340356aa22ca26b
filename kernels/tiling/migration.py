"""Brings the entries of an older tuning table to today's format, as they are read. No other code knows the old ones."""

from typing import Any

Row = dict[str, Any]

FORMAT = 2
GROUPED_MATMUL = "grouped_matmul_finalize_routing"


def _with_todays_fields(row: Row) -> Row:
    """Format 1 had one name for two fields, and two fields that no kernel reads."""
    if not isinstance(row.get("tiling"), dict) or not isinstance(row.get("problem"), dict):
        return row  # the reader says what is wrong with it
    is_grouped = row["problem"].get("op") == GROUPED_MATMUL
    names, unread = {"merge": "cube_merge" if is_grouped else "vector_merge"}, ("chunk", "combine") * is_grouped
    return row | {"tiling": {names.get(key, key): value for key, value in row["tiling"].items() if key not in unread}}


def _for_few_routed_tokens(rows: list[Row]) -> list[Row]:
    """In format 1, the routed experts' entry for 256 tokens also served the shorter ranges that had none."""
    keys = [(row.get("soc"), row.get("problem")) for row in rows]
    copies = [
        row | {"problem": problem | {"max_tokens": tokens}}
        for row, (_, problem) in zip(rows, keys, strict=True)
        if isinstance(problem, dict) and (problem.get("op"), problem.get("max_tokens")) == ("fused_experts", 256)
        for tokens in (16, 64)
    ]
    return [copy for copy in copies if (copy.get("soc"), copy["problem"]) not in keys]


def entries_of(document: Row) -> list[Row]:
    if document["format"] not in (1, FORMAT):
        raise ValueError(f"it has format {document['format']!r}, and this release reads formats up to {FORMAT}")
    if document["format"] == FORMAT:
        return document["entries"]
    rows = [_with_todays_fields(dict(row)) for row in document["entries"]]
    return rows + _for_few_routed_tokens(rows)
