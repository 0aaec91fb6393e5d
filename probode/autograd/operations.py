"""Torch's functions on symbols, by name. A function, a method and an operator share an entry."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from probode.field.rules import RULES, where


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move entries, or pad with zeros, so torch itself can apply them to the slots.
MOVES = _words(
    """getitem setitem copy view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze
    T mT t transpose swapaxes permute movedim moveaxis expand expand_as broadcast_to repeat tile
    repeat_interleave cat concat concatenate stack hstack vstack column_stack unbind split chunk
    tensor_split narrow select index_select gather roll flip clone contiguous diag diagonal diag_embed
    tril triu atleast_1d atleast_2d zero"""
)
CASTS = _words("to type type_as float double cpu as_tensor")
IDLE = _words("dropout requires_grad")  # traced where they return their argument
# These read only the shape, dtype or device of their argument.
LIKES = _words("zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full")
# Values leave autograd here.
ESCAPES = _words(
    "item tolist numpy array __float__ __int__ __bool__ index data detach tensor new_tensor Tensor"
)
# A change in the arguments of these can make f jump.
SWITCHES = _words(
    """lt le gt ge less less_equal greater greater_equal sign sgn heaviside floor ceil round trunc frac
    remainder mod fmod floordiv floor_divide argmax argmin bucketize searchsorted long int"""
)
TRANSPOSES = _words("T mT t transpose")
PRODUCTS = _words("matmul rmatmul mm mv bmm linear")


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: Any, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Any:
        return function(x, axis=axis if dim is None else dim, keepdims=keepdim)

    return rule


def _norm(x: Any, p: Any = None, dim: Any = None, keepdim: bool = False, ord: Any = None, **rest: Any) -> Any:
    if {p, ord} - {None, 2, "fro"} or any(rest.values()) or (ord and dim is None and x.ndim > 1):
        raise TypeError("only the Euclidean norm is traced")
    return np.linalg.norm(x, axis=dim, keepdims=keepdim)


def _sigmoid(x: Any) -> Any:
    small = np.exp(-abs(x))
    return where(x < 0, small, 1.0) / (1 + small)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return where(beta * x > threshold, x, np.log1p(np.exp(beta * x)) / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + RULES[math.erf](x / math.sqrt(2))) / 2


def _extreme(whole: Callable[..., Any], pairwise: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other=None: whole(x) if other is None else pairwise(x, other)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "radd": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul": operator.mul,
    "rmul": operator.mul,
    "div": operator.truediv,
    "truediv": operator.truediv,
    "rdiv": lambda a, b: b / a,
    "rtruediv": lambda a, b: b / a,
    "pow": np.power,
    "rpow": lambda a, b: np.power(b, a),
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": np.logical_and,
    "or": np.logical_or,
    "invert": np.logical_not,
    "where": lambda condition, a, b: where(condition, a, b),
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "asinh": np.arcsinh,
    "atanh": np.arctanh,
    "erf": RULES[math.erf],
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": lambda x, min=None, max=None: RULES[np.clip](x, min, max),
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "max": _extreme(np.max, np.maximum),
    "min": _extreme(np.min, np.minimum),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "gelu": _gelu,
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: where(x > 0, x, 0.0),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, negative_slope * x),
    "elu": lambda x, alpha=1.0: where(x > 0, x, alpha * np.expm1(x)),
    "sum": _reduction(np.sum),
    "mean": _reduction(np.mean),
    "prod": _reduction(np.prod),
    "norm": _norm,
    "linalg_norm": lambda x, ord=None, **rest: _norm(x, ord=ord, **rest),
    "linalg_vector_norm": lambda x, ord=2, **rest: _norm(x, ord, **rest),
    "cumsum": lambda x, dim: np.cumsum(x, dim),
    "diff": lambda x, n=1, dim=-1: np.diff(x, n, dim),
    "linear": lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    "rmatmul": lambda a, b: b @ a,
    **dict.fromkeys(("matmul", "mm", "mv", "bmm", "dot"), operator.matmul),
}
OPERATIONS["clip"] = OPERATIONS["clamp"]
OPERATIONS |= {
    name: getattr(np, name)
    for name in _words(
        """sqrt square reciprocal exp expm1 exp2 log log1p log2 log10 sin cos tan sinh cosh tanh arcsin
        arccos arctan arctan2 hypot maximum minimum sign floor ceil remainder fmod heaviside outer
        multiply divide subtract negative positive logical_and logical_or logical_not"""
    )
}
TRACED = MOVES | CASTS | IDLE | OPERATIONS.keys()
