"""Compiles the Triton kernels, with the arguments of real calls, and prints their names.

The argument is a compute capability, such as 90. No GPU is needed. This runs as a script because
the test process may have Triton in interpreter mode.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmdet_diou.ops.backends.cuda import losses, soft_suppression, sorting, suppression
from mmdet_diou.ops.backends.interface import DecayRule, NMSInput, OverlapSpec, SuppressionRule
from mmdet_diou.ops.formulas import decay, geometry

POINTER_TYPES = {
    torch.float32: '*fp32',
    torch.float64: '*fp64',
    torch.int32: '*i32',
    torch.int64: '*i64',
}
TARGET = GPUTarget('cuda', int(sys.argv[1]), 32)


def compile_without_launch(kernel, grid, *args, num_warps=4, **kwargs):
    """Replace ``launch_kernel``: compile ``kernel`` and check that its PTX rounds correctly."""
    signature = {}
    constants = {}
    values = dict(zip(kernel.arg_names, args), **kwargs)
    for parameter in kernel.params:
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = 'constexpr'
            constants[parameter.name] = value
        else:
            signature[parameter.name] = (
                POINTER_TYPES[value.dtype] if torch.is_tensor(value) else 'i32'
            )
    source = triton.compiler.ASTSource(kernel, signature, constants)
    options = dict(num_warps=num_warps, enable_fp_fusion=False)
    assembly = triton.compile(source, target=TARGET, options=options).asm
    assert assembly['cubin'] and f'sm_{TARGET.arch}' in assembly['ptx']
    assert 'div.full' not in assembly['ptx'] and 'sqrt.approx' not in assembly['ptx']
    print(kernel.__name__)


for module in losses, soft_suppression, sorting, suppression:
    module.launch_kernel = compile_without_launch

for dtype, overlap_spec, weights_per_row, with_gradient in [
    (torch.float32, OverlapSpec(geometry.IOU), 0, False),
    (torch.float32, OverlapSpec(geometry.GIOU), 1, True),
    (torch.float64, OverlapSpec(geometry.DIOU), 0, True),
    (torch.float32, OverlapSpec(geometry.CIOU), 4, True),
    (torch.float64, OverlapSpec(geometry.CIOU, 0.5, True), 1, True),
]:
    boxes = torch.ones(2, 4, dtype=dtype)
    weight = boxes[:, :weights_per_row] if weights_per_row else None
    losses.compute_loss_and_gradient(overlap_spec, boxes, boxes, weight, with_gradient)
    if overlap_spec.overlap_type >= geometry.DIOU:
        losses.compute_pairwise_overlaps(overlap_spec, boxes, boxes)

for dtype, rule_type, labels, feature_dim in [
    (torch.float64, geometry.GREEDY_RULE, None, 0),
    (torch.float32, geometry.DIOU_RULE, torch.arange(2), 0),
    (torch.float32, geometry.ADAPTIVE_RULE, None, 1),
    (torch.float32, geometry.FEATURE_RULE, torch.arange(2), 32),
]:
    features = torch.ones(2, feature_dim, dtype=dtype) if feature_dim else None
    nms_input = NMSInput(torch.ones(2, 4, dtype=dtype), torch.ones(2), labels, features)
    suppression.run_nms(SuppressionRule(rule_type, 0.5), nms_input, 2)

for dtype, decay_type, labels, features, num_boxes in [
    (torch.float64, decay.GAUSSIAN_DECAY, None, None, 2),
    (torch.float32, decay.LINEAR_DECAY, torch.arange(600), None, 600),
    (torch.float32, decay.LOGISTIC_DECAY, torch.arange(600), torch.ones(600, 32), 600),
]:
    boxes = torch.ones(num_boxes, 4, dtype=dtype)
    nms_input = NMSInput(boxes, torch.ones(num_boxes), labels, features)
    soft_suppression.run_soft_nms(DecayRule(decay_type, 0.1), nms_input, 2)
