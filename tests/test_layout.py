import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ORDER = (
    *("errors", "watchdog", "budget", "files", "spec", "operators", "network", "bounds", "search", "metrics"),
    *("repairer", "api", "suites", "reports", "testing", "cli", "__main__"),
)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "vere_spec" and name[1:2] and name[1] in ORDER)


def test_imports_run_one_way():
    package = ROOT / "vere_spec"
    files = [path for path in package.rglob("*.py") if path != package / "__init__.py"]
    backwards = [
        (path.name, part)
        for path in files
        for part in imported_parts(path)
        if ORDER.index(part) > ORDER.index(path.relative_to(package).parts[0].removesuffix(".py"))
    ]
    assert files and not backwards


def test_every_package_ships():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "vere_spec").rglob("__init__.py")}
    assert found <= set(listed)
