"""Print Markdown tables a row at a time, so that a long run shows what it has."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Table = Iterator[Sequence[str]]


def print_table(table: Callable[..., Table], *arguments: Any) -> None:
    """The function's docstring is the title, and its first row the header."""
    print(f"\n### {table.__doc__}\n")
    for index, cells in enumerate(table(*arguments)):
        rule = "\n" + "|---" * len(cells) + "|" if index == 0 else ""
        print(f"| {' | '.join(cells)} |{rule}", flush=True)
