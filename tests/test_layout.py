import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ORDER = (
    *("audit", "errors", "watchdog", "budget", "span", "files", "spec", "operators", "network", "bounds", "search"),
    *("certificates", "metrics", "repairer", "api", "suites", "reports", "testing", "cli", "__main__"),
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


def test_only_the_search_package_says_holds():
    def says_holds(node):
        return isinstance(node, ast.Call) and any(
            isinstance(argument, ast.Constant) and argument.value == "holds"
            for argument in [*node.args, *(keyword.value for keyword in node.keywords)]
        )

    files = (ROOT / "vere_spec").rglob("*.py")
    found = [path for path in files if any(map(says_holds, ast.walk(ast.parse(path.read_text(encoding="utf-8")))))]
    assert found == [ROOT / "vere_spec" / "search" / "verification.py"]


def test_the_trusted_code_has_the_size_that_the_docs_state():
    """To within a tenth. Each row names files and folders of the package, and ends with their lines."""
    section = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("## What a proof rests on")[2]
    rows = re.findall(r"^\| [^|]+ \| (`.+`) \| ([\d,]+) \|$", section, re.MULTILINE)
    assert len(rows) >= 5
    for names, stated in rows:
        paths = [ROOT / "vere_spec" / name for name in re.findall(r"`(.+?)`", names)]
        files = [file for path in paths for file in (path.glob("*.py") if path.is_dir() else [path])]
        lines = sum(file.read_text(encoding="utf-8").count("\n") for file in files)
        assert abs(int(stated.replace(",", "")) - lines) <= lines / 10, (names, lines)


def test_every_package_ships():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "vere_spec").rglob("__init__.py")}
    assert found <= set(listed)
