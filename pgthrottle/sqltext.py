"""Finding the place of a syntax error in a user's SQL fragment. The server has the last word."""

from typing import Literal, TypeAlias

from pglast.parser import ParseError, parse_sql_json, scan

from pgthrottle.errors import Refused

Role: TypeAlias = Literal["filter", "assign", "order_by"]

_PREFIXES: dict[Role, str] = {
    "filter": "DELETE FROM t WHERE ",
    "assign": "UPDATE t SET ",
    "order_by": "SELECT FROM t ORDER BY ",
}


def check_fragment(role: Role, fragment: str | None) -> None:
    """Refuse a fragment that does not parse, pointing at the place."""
