"""The functions, layers and attributes of Python and PyTorch that a pure f may use.

Each computes its result from its arguments alone, and reads tensors only through the dispatcher.
A few, such as dropout, do so only with some arguments, which `check_pure_call` checks.
"""

import abc
import argparse
import builtins
import functools
import inspect
import math
import operator
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pnode._core.results import TraceError
from pnode._rhs.captures.code import get_package_name
from pnode._rhs.cpu_kernels import is_dense_cpu_tensor


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each is allowed in every one of `_OPERATOR_NAMESPACES` that defines it.
_OPERATOR_NAMES = _split_names("""
    abs acos acosh adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d add add_ addcdiv
    addcmul addmm addmv affine_grid all amax amin any arange arccos arcsin arctan arctan2 argmax
    argmin as_tensor asin asinh atan atan2 atanh atleast_1d atleast_2d avg_pool1d avg_pool2d
    avg_pool3d baddbmm batch_norm bfloat16 bilinear block_diag bmm bool broadcast_tensors
    broadcast_to bucketize cat cdist ceil celu cholesky cholesky_solve chunk clamp clamp_ clamp_max
    clamp_min clip clone column_stack concat concatenate conj contiguous conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d copy_ cos cosh cosine_similarity cpu cross
    cumprod cumsum deg2rad det detach diag diag_embed diagonal diff digamma div div_ divide dot
    double dropout dropout1d dropout2d dstack einsum elu embedding empty empty_like eq erf erfc
    erfinv exp exp2 exp_ expand expand_as expm1 eye fft fft2 fftfreq fftn fftshift fill_ flatten
    flip fliplr flipud float float_power floor fmod full full_like gather ge gelu glu grid_sample
    group_norm gt half hardsigmoid hardswish hardtanh heaviside hstack hypot ifft ifft2 ifftn
    ifftshift index_add index_add_ index_select inner instance_norm int interpolate inv inverse
    irfft irfft2 irfftn is_floating_point is_tensor isfinite isinf isnan kron layer_norm le
    leaky_relu lerp lgamma linear linspace log log10 log1p log2 log_softmax logaddexp logical_and
    logical_not logical_or logit logsigmoid logsumexp long lt lu_solve masked_fill masked_fill_
    matmul matrix_exp matrix_norm matrix_power max max_pool1d max_pool2d max_pool3d maximum mean
    meshgrid min minimum mish mm moveaxis movedim mse_loss mul mul_ multi_dot
    multi_head_attention_forward multiply mv nan_to_num narrow ne neg neg_ negative new_empty
    new_full new_ones new_tensor new_zeros norm normalize ones ones_like outer pad pairwise_distance
    permute pinv pixel_shuffle pixel_unshuffle pow prelu prod rad2deg ravel reciprocal relu relu6
    relu_ remainder repeat repeat_interleave reshape reshape_as rfft rfft2 rfftfreq rfftn rms_norm
    roll rot90 round rsqrt scaled_dot_product_attention scatter scatter_ scatter_add scatter_add_
    scatter_reduce searchsorted select selu sigmoid sigmoid_ sign silu sin sinc sinh slogdet softmax
    softplus softshrink softsign solve solve_triangular sparse_coo_tensor sparse_csr_tensor split
    spmm sqrt square squeeze stack std sub sub_ subtract sum swapaxes t take_along_dim tan tanh
    tanh_ tanhshrink tensor tensordot tile to to_dense topk trace transpose trapezoid tril triu
    true_divide trunc type_as unbind unflatten unfold unsqueeze var vecdot vector_norm view view_as
    view_as_complex view_as_real vstack where xlogy zero_ zeros zeros_like
""")
_OPERATOR_NAMESPACES = (torch, nn.functional, torch.linalg, torch.fft, torch.sparse, Tensor)
# Other attributes of tensors, layers and containers.
_ACCESSORS = _split_names("""
    T args copy count data device dim dtype eps forward func get imag index indices is_cuda
    is_sparse items keys mT ndim ndimension nelement numel real requires_grad requires_grad_ shape
    size training type values
""")
# If f uses one of these, its guard checks that no captured list or dict changes.
LIST_MUTATION_METHODS = _split_names("append extend insert pop reverse")
ALLOWED_ATTRIBUTES = set(_OPERATOR_NAMES | _ACCESSORS | LIST_MUTATION_METHODS)

_FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_ALLOWED_DTYPES = (*_FLOAT_DTYPES, torch.int64, torch.int32, torch.bool)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr)

_BUILTINS = _split_names("""
    NotImplementedError RuntimeError TypeError ValueError abs all any bool callable dict divmod
    enumerate filter float int isinstance iter len list map max min next pow range reversed round
    set slice sorted str sum super tuple zip
""")
_NUMPY_NAMES = _split_names("abs ceil cos exp floor log power prod sin sqrt")
_PYTHON_FUNCTIONS = [
    *map(vars(builtins).get, _BUILTINS),
    *filter(inspect.isbuiltin, vars(math).values()),
    *map(vars(np).get, _NUMPY_NAMES),
]

_LAYER_CLASSES = [
    getattr(nn, name)
    for name in _split_names("""
        AdaptiveAvgPool1d AdaptiveAvgPool2d AvgPool1d AvgPool2d AvgPool3d BatchNorm1d BatchNorm2d
        BatchNorm3d Bilinear CELU CircularPad1d CircularPad2d ConstantPad1d ConstantPad2d Conv1d
        Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Dropout Dropout1d Dropout2d
        ELU Embedding Flatten GELU GLU GRUCell GroupNorm Hardsigmoid Hardswish Hardtanh Identity
        InstanceNorm1d InstanceNorm2d InstanceNorm3d LSTMCell LayerNorm LeakyReLU Linear LogSigmoid
        LogSoftmax MaxPool1d MaxPool2d MaxPool3d Mish Module ModuleDict ModuleList
        MultiheadAttention PReLU ParameterDict ParameterList PixelShuffle PixelUnshuffle RMSNorm
        RNNCell ReLU ReLU6 ReflectionPad1d ReflectionPad2d ReplicationPad1d ReplicationPad2d SELU
        Sequential SiLU Sigmoid Softmax Softplus Softsign Tanh Tanhshrink TransformerDecoderLayer
        TransformerEncoder TransformerEncoderLayer Unflatten Upsample ZeroPad1d ZeroPad2d
    """)
]
_LAYER_CLASSES.append(nn.modules.linear.NonDynamicallyQuantizableLinear)  # Attention uses it.
# The library classes from which an object that f captures may derive.
ALLOWED_BASE_CLASSES = {
    base
    for cls in (*_LAYER_CLASSES, abc.ABC, typing.Generic, argparse.Namespace, types.SimpleNamespace)
    for base in cls.__mro__
}

# Each getter returns the allowed functions of its owner. They are read at every solve, because
# the user may patch them at any time.
_FUNCTION_GETTERS: list[tuple[object, operator.attrgetter[Any]]] = [
    *(
        (namespace, operator.attrgetter(*_OPERATOR_NAMES.intersection(dir(namespace))))
        for namespace in _OPERATOR_NAMESPACES
    ),
    *((cls, operator.attrgetter("forward", "__call__")) for cls in _LAYER_CLASSES),
    (torch, operator.attrgetter("enable_grad", "no_grad", "set_grad_enabled", "is_grad_enabled")),
    (torch, operator.attrgetter("Size", "autocast", "autograd.grad", "device", "finfo")),
]

_LIBRARY_OBJECTS = (
    *_LAYER_CLASSES,
    nn.Module(),
    nn.Parameter,
    list,
    dict,
    types.FunctionType,
    types.MethodType,
    types.GeneratorType,
    functools.partial,
)
_LIBRARY_ATTRIBUTES = frozenset().union(*map(dir, _LIBRARY_OBJECTS))


def allow_class(cls: type, *method_names: str) -> None:
    """Let a pure f capture instances of one of pnode's classes, and call these methods.

    A method must behave like a layer: its torch calls alone determine its result and its errors.
    """
    ALLOWED_BASE_CLASSES.add(cls)
    if method_names:
        ALLOWED_ATTRIBUTES.update(method_names)
        _FUNCTION_GETTERS.append((cls, operator.attrgetter("__call__", *method_names)))


def is_allowed_tensor(tensor: Tensor) -> bool:
    """Return whether a pure f may capture `tensor`: a dense, COO or CSR tensor on the CPU."""
    if tensor.layout in _SPARSE_LAYOUTS:
        has_base_type = type(tensor) in (Tensor, nn.Parameter)
        return has_base_type and tensor.is_cpu and tensor.dtype in _FLOAT_DTYPES
    return is_dense_cpu_tensor(tensor, *_ALLOWED_DTYPES)


# The functions that are pure only with some arguments. The Python functions among them pass the
# inspected arguments to a function mode by keyword, except for the rate of attention's dropout.
_DROPOUT_FUNCTIONS = ("dropout", "dropout1d", "dropout2d")
_ATTENTION_RATE_INDICES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_SIZE_INDICES = {"sparse_coo_tensor": 2, "sparse_csr_tensor": 3}
CONDITIONALLY_PURE_NAMES = frozenset(
    {*_DROPOUT_FUNCTIONS, *_ATTENTION_RATE_INDICES, *_SIZE_INDICES}
    | {"batch_norm", "instance_norm", "embedding"}
)


def check_pure_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise TraceError if a call of one of `CONDITIONALLY_PURE_NAMES` would not be pure."""

    def get_argument(index: int, *keywords: str) -> Any:
        if index < len(args):
            return args[index]
        return next((kwargs[keyword] for keyword in keywords if keyword in kwargs), None)

    if name in _DROPOUT_FUNCTIONS:
        if get_argument(1, "p") and get_argument(2, "training", "train"):
            raise TraceError("it applies dropout in training mode")
    elif name in _ATTENTION_RATE_INDICES:
        if get_argument(_ATTENTION_RATE_INDICES[name], "dropout_p") and kwargs.get("training", 1):
            raise TraceError("it applies dropout to attention weights in training mode")
    elif name in _SIZE_INDICES:
        if get_argument(_SIZE_INDICES[name], "size") is None:
            raise TraceError(f"the shape that {name}() returns depends on the data; pass its size")
    elif name == "batch_norm":
        if get_argument(5, "training"):
            raise TraceError("it applies batch normalization in training mode")
    elif name == "instance_norm":
        statistics = get_argument(3, "running_mean"), get_argument(4, "running_var")
        if get_argument(5, "use_input_stats") and any(x is not None for x in statistics):
            raise TraceError("it updates the statistics of instance normalization in training mode")
    elif kwargs.get("max_norm") is not None:
        raise TraceError("it looks up an embedding with max_norm, which modifies the table")


def is_library_attribute(name: str) -> bool:
    """Return whether a tensor, layer, container or function has an attribute of this name."""
    return name in _LIBRARY_ATTRIBUTES or name.startswith("__")


def get_allowed_function_ids() -> frozenset[int]:
    """Return the ids of the library functions that a pure f may call.

    The set is empty while any of PyTorch's allowed functions is patched, because any layer may
    call the replacement.
    """
    try:
        return _collect_function_ids(tuple([getter(owner) for owner, getter in _FUNCTION_GETTERS]))
    except TypeError:  # A function has been replaced by an unhashable object.
        return frozenset()


@functools.lru_cache(maxsize=1)
def _collect_function_ids(groups: tuple[tuple[object, ...], ...]) -> frozenset[int]:
    # In the `torch` namespace, names such as `float` and `fft` are dtypes and modules.
    other_types = (torch.dtype, types.ModuleType)
    functions = [value for group in groups for value in group if not isinstance(value, other_types)]
    if not all(map(_is_unpatched, functions)):
        return frozenset()
    return frozenset(map(id, (*functions, *_PYTHON_FUNCTIONS)))


def _is_unpatched(function: object) -> bool:
    if type(function) is types.FunctionType:
        # `functools.wraps` copies `__module__` to a wrapper, but not `__globals__`.
        return get_package_name(function.__globals__.get("__name__")) in ("torch", "pnode")
    if isinstance(function, type):
        return get_package_name(function.__module__) == "torch"
    return type(function) in (types.BuiltinFunctionType, types.MethodDescriptorType)
