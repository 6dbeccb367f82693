"""A table of plain text, for a terminal or a notebook."""

import html
import io
from collections.abc import Sequence
from typing import NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text


class Table(NamedTuple):
    """No cell is read as markup. The first `labels` columns align left, the others right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1

    def text(self) -> str:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(self.header):
            table.add_column(Text(name), justify="left" if index < self.labels else "right")
        for row in self.rows:
            table.add_row(*map(Text, row))
        # So wide that no figure is cut short.
        output = io.StringIO()
        rich.console.Console(file=output, width=1000, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in output.getvalue().splitlines())

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(x)}</{tag}>' for x in cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
