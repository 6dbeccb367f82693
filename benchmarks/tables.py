"""Print Markdown tables a row at a time, so that a long run shows what it has."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

Table = Iterator[Sequence[str]]


def run(
    parser: argparse.ArgumentParser,
    tables: Sequence[Callable[[Any], Table]],
    prepare: Callable[[argparse.Namespace], Any],
) -> None:
    """Prints the tables that the command line names, or all of them.

    Args:
        parser: With the script's own options.
        tables: Each one's docstring is its title, and its first row the header.
        prepare: From the options to the argument of every table.
    """
    by_name = {table.__name__: table for table in tables}
    parser.add_argument("--tables", nargs="+", choices=by_name, default=list(by_name))
    options = parser.parse_args()
    argument = prepare(options)
    for table in map(by_name.__getitem__, options.tables):
        print(f"\n### {table.__doc__}\n")
        for index, cells in enumerate(table(argument)):
            rule = "\n" + "|---" * len(cells) + "|" if index == 0 else ""
            print(f"| {' | '.join(cells)} |{rule}", flush=True)


def training_parser(description: str | None, out: str) -> argparse.ArgumentParser:
    """The options of a study that trains networks and keeps them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--data-dir", help="the TFDS folder (default: $TFDS_DATA_DIR)")
    return parser


def kept(options: argparse.Namespace, name: str, measure: Callable, *arguments: Any) -> Any:
    """The figures that an earlier run stored under this name, or else new ones."""
    path = options.out / f"{name}.json"
    if not path.exists():
        text = json.dumps(measure(*arguments))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())
