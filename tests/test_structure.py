"""What import-linter's contracts in pyproject.toml cannot say."""

import graphlib

import grimp

# Imports that close a cycle, and are still to be removed.
KNOWN = {("warmfs.filesystems.s3._minio", "warmfs.filesystems.s3._client")}


def test_no_modules_import_each_other():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("warmfs", cache_dir=None)
    imports = {
        module: {
            imported
            for imported in graph.find_modules_directly_imported_by(module)
            if (module, imported) not in KNOWN
        }
        for module in graph.modules
    }
    assert "warmfs._core.store" in imports["warmfs._core.storage"]
    graphlib.TopologicalSorter(imports).prepare()  # A `CycleError` lists the modules.
