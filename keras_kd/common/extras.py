"""Import what only an extra installs."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0].replace("_", "-")
        raise ImportError(f'This needs `{package}`: pip install "keras-kd[{extra}]"') from None
