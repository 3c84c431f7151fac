"""Counts tensor operators and host synchronizations on the path that a GPU takes, without one.

A ``DeviceTensor`` holds CPU data, but reports another device. It has no ``numpy`` or ``tolist``.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from mmdet_diou.ops import transfer

DEVICE = torch.device('meta')
aten = torch.ops.aten


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_data):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host_data.shape, strides=host_data.stride(), dtype=host_data.dtype, device=DEVICE
        )
        tensor.host_data = host_data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError(f'{operator} ran outside OperatorCounter')


class OperatorCounter(TorchDispatchMode):
    """Runs operators on ``DeviceTensor``s and plain tensors, and lists all but the views."""

    def __init__(self):
        super().__init__()
        self.operators = []
        self.synchronizations = []

    def __enter__(self):
        transfer.ASYNC_DEVICE_TYPES.add(DEVICE.type)
        return super().__enter__()

    def __exit__(self, *exception):
        transfer.ASYNC_DEVICE_TYPES.discard(DEVICE.type)
        return super().__exit__(*exception)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [item for item in tree_flatten((args, kwargs))[0] if torch.is_tensor(item)]
        reads_device = any(tensor.device == DEVICE for tensor in tensors)
        writes_device = kwargs['device'] == DEVICE if kwargs.get('device') else reads_device
        if not operator.is_view and operator is not aten._unsafe_view.default:
            self.operators.append(operator)
        if reads_device != writes_device and tensors:
            if not kwargs.get('non_blocking'):
                self.synchronizations.append(operator)
        elif reads_device and _depends_on_values(operator, tensors) and 'output_size' not in kwargs:
            self.synchronizations.append(operator)
        if kwargs.get('device'):
            kwargs['device'] = torch.device('cpu')
        # `new_tensor` leaves a tensor without `host_data`, and fails here. On a GPU it would block.
        host_args, host_kwargs = tree_map_only(
            torch.Tensor,
            lambda tensor: tensor.host_data if tensor.device == DEVICE else tensor,
            (args, kwargs),
        )
        result = operator(*host_args, **host_kwargs)
        return tree_map_only(torch.Tensor, DeviceTensor, result) if writes_device else result


def _depends_on_values(operator, tensors):
    if operator.overloadpacket in (aten.index, aten.index_put_):
        return any(tensor.dtype == torch.bool for tensor in tensors[1:])
    return bool(
        {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operator.tags}
    )
