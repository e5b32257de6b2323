"""What import-linter's contracts in pyproject.toml cannot say."""

import graphlib

import grimp


def test_no_modules_import_each_other():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("warmfs", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "warmfs._core.store" in imports["warmfs._core.storage"]
    graphlib.TopologicalSorter(imports).prepare()  # A `CycleError` lists the modules.
