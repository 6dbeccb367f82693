"""A table of plain text, for a terminal or a notebook."""

import html
import io
from collections.abc import Sequence
from typing import NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

_PADDING = 3  # Between two columns.


def printable(text: object) -> str:
    """`text` with its control characters spelt out, so that no terminal acts on them."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(text))


class Table(NamedTuple):
    """No cell is read as markup. The first `labels` columns align left, the others right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | list[str]]]  # A list is a cell of several lines.
    labels: int = 1

    def text(self) -> str:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        header, *rows = ([Text(_shown(x)) for x in row] for row in (self.header, *self.rows))
        for index, name in enumerate(header):
            table.add_column(name, justify="left" if index < self.labels else "right")
        for row in rows:
            table.add_row(*row)
        columns = zip(header, *rows, strict=True)
        width = sum(max(cell.cell_len for cell in column) + _PADDING for column in columns)
        output = io.StringIO()
        rich.console.Console(file=output, width=width, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in output.getvalue().splitlines())

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str | list[str]]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(_shown(x))}</{tag}>' for x in cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"


def _shown(cell: str | list[str]) -> str:
    return "\n".join(map(printable, cell)) if isinstance(cell, list) else printable(cell)
