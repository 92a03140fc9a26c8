"""No module imports itself, however indirectly. Imports in functions or for types count too."""

from graphlib import TopologicalSorter

import grimp

# Each of these only reaches back when it is called, for functions that are built on it.
EXEMPT = [
    ("opwire.array_api.tensor", "opwire"),  # __array_namespace__
    ("opwire.array_api.tensor", "opwire.array_api"),  # methods and operators
    ("opwire.array_api.conversion", "opwire.array_api"),  # asarray of tensors or traced numbers
]


def test_imports_have_no_cycle():
    graph = grimp.build_graph("opwire", "opwire_kernels", "opwire_service", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for importer, imported in EXEMPT:
        imports[importer].remove(imported)
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
