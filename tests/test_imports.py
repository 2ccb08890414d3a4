"""The dependency order of the top-level modules and packages, and the benchmarks' imports."""

import ast
import re

from tests.support.files import REPOSITORY_ROOT

# A module or package may import only from the layers that precede its own.
LAYERS = [
    {"errors", "integrity", "metrics", "migration", "age_intervals", "staging"},
    {"files", "spec", "runtime", "signals", "slurm"},
    {"decode", "plots"},
    {"vision", "models", "checkpoint"},
    {"data", "convert"},
    {"inference"},
    {"evaluation"},
    {"training"},
    {"befit", "numerics", "publishing", "votes"},
    {"device_check"},
    {"tuning"},
    {"cli"},
    {"__init__", "__main__"},
]


def list_imports(path):
    """Return each name that the file `path` imports, as a list of its dotted components."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name.split(".") for name in names]


def test_imports_follow_layer_order():
    layer_indices = {name: index for index, names in enumerate(LAYERS) for name in names}
    package_directory = REPOSITORY_ROOT / "mivolo_jax"
    for path in package_directory.rglob("*.py"):
        importer = path.relative_to(package_directory).with_suffix("").parts[0]
        for package, *components in list_imports(path):
            if package == "mivolo_jax" and components[0] != importer:
                assert layer_indices[components[0]] < layer_indices[importer], (path, components)
            if importer in ("vision", "data"):  # data loader workers must not import JAX
                assert package not in ("jax", "flax"), path


def test_benchmarks_import_only_existing_test_helpers():
    """mypy does not check these imports, and CI does not run the benchmarks."""
    statements = [
        statement
        for path in (REPOSITORY_ROOT / "benchmarks").rglob("*.py")
        for statement in re.findall(r"(?m)^from tests\.\S+ import [^(\n]+$", path.read_text())
    ]
    assert statements
    exec("\n".join(statements), {})
