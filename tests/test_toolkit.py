"""The rules that keep methods copyable: they use only public names, and jaxmem knows none."""

import ast
import importlib
import re

import pytest
from support import ROOT

from jaxmem.runtime import plugins

PAGE = (ROOT / "docs" / "toolkit.md").read_text()
PUBLIC = {
    module: set(re.findall(r"`(\w+)[`(]", section))
    for module, section in re.findall(r"^### `([\w.]+)`\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)
}


def private_uses(source):
    """Yields each name of jaxmem's that the source uses, and that is not public."""
    modules = {}
    for node in ast.walk(tree := ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names if x.name.startswith("jaxmem."))
        elif isinstance(node, ast.ImportFrom) and node.level > 1:
            yield ".."
        elif isinstance(node, ast.ImportFrom) and str(node.module).startswith("jaxmem"):
            for alias in node.names:
                if (name := f"{node.module}.{alias.name}") in PUBLIC:
                    modules[alias.asname or alias.name] = name
                elif alias.name not in PUBLIC.get(node.module, ()):
                    yield name
    for node in ast.walk(tree):
        module = isinstance(node, ast.Attribute) and modules.get(getattr(node.value, "id", ""))
        if module and node.attr not in PUBLIC[module]:
            yield f"{module}.{node.attr}"


@pytest.mark.parametrize(
    "line",
    [
        "from jaxmem.step.builder import Step",
        "from jaxmem.weights import npz",
        "from jaxmem.weights import names; names.stack",
        "import jaxmem.runtime.plugins",
        "from ..contrastive import hf",
    ],
)
def test_a_private_use_is_noticed(line):
    assert len(list(private_uses(line))) == 1


def test_methods_and_configs_use_only_public_names():
    files = [*ROOT.glob("trainers/**/*.py"), *ROOT.glob("configs/*.py")]
    assert len(files) > 40
    assert not {f"{file}: {name}" for file in files for name in private_uses(file.read_text())}


@pytest.mark.parametrize("module", PUBLIC)
def test_the_manual_lists_each_modules_public_names(module):
    imported = importlib.import_module(module)
    offered = {name for name in imported.__all__ if f"{module}.{name}" not in PUBLIC}
    assert offered == PUBLIC[module]
    assert all(hasattr(imported, name) for name in offered)


def test_the_package_names_no_method():
    names = "|".join(plugins.shipped_trainers())
    mention = re.compile(rf"[\"'`./_]({names})\b|I-JEPA|BK-SDM|DeepLab")
    lines = (line for file in ROOT.glob("jaxmem/**/*.py") for line in file.read_text().splitlines())
    assert list(filter(mention.search, lines)) == ['DEFAULT_TRAINER = "contrastive"']
