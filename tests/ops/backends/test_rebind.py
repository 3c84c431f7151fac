import pkgutil

from mmdet_diou.ops import formulas
from mmdet_diou.ops.backends.rebind import FORMULA_MODULES


def test_rebind_formulas_merges_every_formula_module():
    expected = {module.name for module in pkgutil.iter_modules(formulas.__path__)}
    assert {module.__name__.rpartition('.')[2] for module in FORMULA_MODULES} == expected


def test_formula_modules_have_no_conflicting_names():
    """In the merged namespace, the last definition of a name would replace the others."""
    value_by_name = {}
    conflicts = set()
    for module in FORMULA_MODULES:
        for name, value in vars(module).items():
            if not name.startswith('__') and value_by_name.setdefault(name, value) is not value:
                conflicts.add((module.__name__, name))
    # The one intended replacement: the series takes over from the atan2 imported from torch.
    assert conflicts == {('mmdet_diou.ops.formulas.arctangent', 'atan2')}
