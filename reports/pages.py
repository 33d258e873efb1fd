"""Each command's page. Registering a command adds its own."""

from collections.abc import Callable
from dataclasses import dataclass

from crosspath.reports.document import Block


@dataclass(frozen=True)
class Page:
    # Given a run, and with `has_sides`, the value of --by.
    blocks: Callable[..., list[Block]]
    # The field of a row whose items each get a line of CSV, and the prefix of their columns.
    csv_lines: tuple[str, str] = ("", "")
    has_sides: bool = False


PAGES: dict[str, Page] = {}
