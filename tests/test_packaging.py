import tomllib

from support import ROOT


def test_pyproject_lists_every_package():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = set()
    for package, folder in setuptools["package-dir"].items():
        for file in (ROOT / folder).rglob("*.py"):
            assert (file.parent / "__init__.py").exists(), file
            found.add(".".join([package, *file.parent.relative_to(ROOT / folder).parts]))
    assert found >= {"jaxmem", "jaxmem.configs", "jaxmem.trainers"}
    assert sorted(setuptools["packages"]) == sorted(found)
