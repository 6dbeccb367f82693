"""The folders are the architecture, and the types between them are checked."""

import ast
import re

import pytest
from helpers import ROOT, finish, start

PACKAGE = ROOT / "keras_kd"
MODULES = sorted(PACKAGE.rglob("*.py"))
# A place may import only from those below it, and from itself.
LEVELS = [
    ["__init__"],
    ["distiller", "callbacks"],
    ["students", "specialists", "shipping", "data"],
    ["training"],
    ["objective"],
    ["teachers"],
    ["probing"],
    ["losses"],
    ["distribute", "runtimes"],
    ["common"],
]
DEPTH = {place: depth for depth, places in enumerate(LEVELS) for place in places}


def nodes(module):
    return ast.walk(ast.parse(module.read_text()))


def imported_places(module):
    for node in nodes(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.startswith("keras_kd"):
                    yield path.split(".")[1]


def test_imports_point_one_way():
    upwards = [
        (str(module), imported)
        for module in MODULES
        for own in [module.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for imported in imported_places(module)
        if imported != own and DEPTH[imported] <= DEPTH[own]
    ]
    assert upwards == []


def test_private_names_of_other_objects_are_in_one_module():
    users = {
        module.name
        for module in MODULES
        for node in nodes(module)
        if isinstance(node, ast.Attribute) and re.match(r"_(?!_|replace$)|__module__", node.attr)
        if not (isinstance(node.value, ast.Name) and node.value.id == "self")
    }
    assert users == {"private_api.py"}


def test_the_map_lists_every_module_under_its_folder():
    listed, folder = set(), ""
    for line in (ROOT / "docs/architecture.md").read_text().splitlines():
        if heading := re.match(r"### `keras_kd/(.*)`", line):
            folder = heading[1]
        elif row := re.match(r"\| (`.*?\.py`) \|", line):
            listed |= {folder + name for name in re.findall(r"`(.*?)`", row[1])}
    assert listed == {x.relative_to(PACKAGE).as_posix() for x in MODULES if x.stem != "__init__"}


MISSPELT = """
from keras_kd import Distiller

def use(distiller: Distiller) -> None:
    assert distiller._plan
    distiller._plan.objectiv
    distiller._plan.objective.term
    distiller._teacher.preproceses
"""


@pytest.mark.slow
def test_a_misspelt_attribute_fails_mypy():
    output = finish(
        start("-m", "mypy", "-c", MISSPELT, "--config-file=", "--ignore-missing-imports", cwd=ROOT),
        1,
    )
    assert re.findall(r'error: "(\w+)" has no attribute', output) == [
        "TrainingPlan",
        "Objective",
        "Teacher",
    ]
