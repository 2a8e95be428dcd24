"""The import contracts in pyproject.toml compare siblings, so they miss a circle through a package's __init__.py."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    """The graph includes imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("shardmix", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["shardmix.torch.loader"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the files
