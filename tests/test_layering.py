"""The package's imports point down the layers that docs/contributing.md lists."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ['tools', 'deploy', 'patches', 'datasets', 'engine', 'evaluation', 'models']
LAYERS += ['postprocess', 'registry', 'ops', 'utils']
PATHS = {
    '.'.join(path.relative_to(ROOT).with_suffix('').parts).removesuffix('.__init__'): path
    for path in sorted(ROOT.glob('mmdet_diou/**/*.py'))
    if '.mim' not in path.parts  # scripts for `mim run`, which are not modules
}


def list_imports(module):
    """List the modules of the package that `module` imports, also inside functions."""
    package = '.'.join(PATHS[module].parent.relative_to(ROOT).parts)
    imports = []
    for node in ast.walk(ast.parse(PATHS[module].read_bytes())):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name('.' * node.level + (node.module or ''), package)
            names = [f'{base}.{alias.name}' for alias in node.names]
            imports += [name if name in PATHS else base for name in names]
    return [name for name in imports if name in PATHS]


def get_layer_index(module):
    return LAYERS.index(module.split('.')[1]) if '.' in module else -1


def test_imports_point_down_the_layers():
    upward_imports = [
        (module, imported)
        for module in PATHS
        for imported in list_imports(module)
        if get_layer_index(imported) < get_layer_index(module)
    ]
    assert upward_imports == []


def test_imports_have_no_cycle():
    graph = {module: list_imports(module) for module in PATHS}
    assert any(graph.values())
    TopologicalSorter(graph).prepare()  # raises a CycleError that names the modules


@pytest.mark.parametrize('module', [name for name in PATHS if PATHS[name].name == '__init__.py'])
def test_init_defines_no_function_or_class(module):
    nodes = ast.walk(ast.parse(PATHS[module].read_bytes()))
    assert not any(isinstance(node, (ast.FunctionDef, ast.ClassDef)) for node in nodes)
