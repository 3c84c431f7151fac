from pathlib import Path

import mmcv.ops
import torch
from mmdet.models import BaseDetector, BaseMOTModel, SSDHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

from mmdet_diou.patches.patching import Patch, add_precondition, apply_patch
from mmdet_diou.patches.table import PATCHES, apply_patches
from mmdet_diou.postprocess import nms_config
from tests.utils import models
from tests.utils.processes import run_python


def test_import_replaces_exactly_the_attributes_in_the_table():
    script = """
import inspect, sys
import mmdet.apis, mmdet.datasets, mmdet.engine, mmdet.evaluation, mmdet.models
import mmdet.utils.large_image

def take_snapshot():
    attributes = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.split('.')[0] in ('mmcv', 'mmdet', 'mmengine'):
            for name, value in list(vars(module).items()):
                if inspect.isclass(value) and value.__module__ == module_name:
                    attributes |= {(value, key): item for key, item in vars(value).items()}
                elif inspect.isfunction(value):
                    attributes[module, name] = value
    return attributes

before = take_snapshot()
from mmdet_diou.patches.table import PATCHES
after = take_snapshot()
known_owners = {owner for owner, _ in before}
changed = {key for key in after if key[0] in known_owners and after[key] is not before.get(key)}

expected = {(patch.owner, patch.attribute) for patch in PATCHES}
# A function is also replaced in the modules that import it.
functions = [after[key] for key in expected if inspect.ismodule(key[0])]
expected |= {key for key in changed if any(after[key] is function for function in functions)}
expected.add((sys.modules['mmengine.runner'].CheckpointLoader, '_schemes'))  # a registry
assert changed == expected, changed ^ expected
"""
    run_python('-c', script, cwd=Path(__file__).parents[2])


def test_apply_patches_is_idempotent():
    before = [vars(patch.owner)[patch.attribute] for patch in PATCHES]
    apply_patches()
    assert [vars(patch.owner)[patch.attribute] for patch in PATCHES] == before
    assert not hasattr(BaseDetector.add_pred_to_datasample.__wrapped__, '__wrapped__')


def test_apply_patch_keeps_classmethod_binding():
    class Base:
        @classmethod
        def get_name(cls, suffix):
            return cls.__name__ + suffix

    class Derived(Base):
        pass

    calls = []
    patch = Patch(Base, 'get_name', add_precondition(lambda *args: calls.append(args)), '')
    apply_patch(patch)
    apply_patch(patch)
    assert Derived.get_name('!') == 'Derived!'
    assert calls == [(Derived, '!')]


def test_lower_layers_keep_the_original_function():
    assert nms_config.batched_nms is mmcv.ops.batched_nms.__wrapped__


def test_patched_functions_keep_globals_of_original():
    for patch in PATCHES:
        patched = getattr(patch.owner, patch.attribute)
        assert patched.__globals__ is patched.__wrapped__.__globals__


def test_patch_of_inherited_method_calls_later_replacement_in_base_class(monkeypatch):
    monkeypatch.setattr(BaseDenseHead, '_predict_by_feat_single', lambda head: 'replaced')
    assert SSDHead.__new__(SSDHead)._predict_by_feat_single() == 'replaced'


def test_patch_of_inherited_method_keeps_method_resolution_order():
    class Base:
        def get_name(self):
            return 'base'

    class Owner(Base):
        pass

    class Mixin(Base):
        def get_name(self):
            return 'mixin'

    class Derived(Owner, Mixin):
        pass

    apply_patch(Patch(Owner, 'get_name', add_precondition(lambda instance: None), ''))
    assert Derived().get_name() == 'mixin'
    assert Owner().get_name() == Owner.get_name(object()) == 'base'


def test_patched_forward_keeps_default_mode_of_tracker():
    class Tracker(BaseMOTModel):
        loss = None

        def predict(self, inputs, data_samples):
            return 'predictions'

    assert Tracker()(torch.zeros(1), []) == 'predictions'


def test_patches_do_not_share_recompilation_limit_of_torch_compile():
    code_ids = {id(getattr(patch.owner, patch.attribute).__code__) for patch in PATCHES}
    assert len(code_ids) == len({(patch.owner, patch.attribute) for patch in PATCHES})


def test_built_in_detector_compiles_without_graph_break():
    overrides = {'neck.num_outs': 3, 'bbox_head.anchor_generator.strides': [8, 16, 32]}
    model = models.build_detector(models.RETINANET, overrides).eval()
    images = models.make_images(1)
    compiled_model = torch.compile(model, backend='eager', fullgraph=True)
    torch.testing.assert_close(compiled_model(images), model(images))
