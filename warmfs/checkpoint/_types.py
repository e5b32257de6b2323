"""Element types, by the names that NumPy and ml_dtypes give them."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

OBJECT_TYPES = ("string", "variant")
"""Elements of varying length, returned as `bytes`."""

_NUMPY = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_ML_DTYPES_IN_TORCH = (
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    "float8_e8m0fnu",
)
_ML_DTYPES = (
    *_ML_DTYPES_IN_TORCH,
    *("float8_e4m3b11fnuz", "float4_e2m1fn", "int2", "int4", "uint2", "uint4"),
)
PACKED_FLOAT4 = "float4_e2m1fn_x2"
_QUANTIZED = ("qint8", "qint16", "qint32", "quint8", "quint16")

DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _ML_DTYPES},
    **{name: np.dtype(name[1:]) for name in _QUANTIZED},
    **dict.fromkeys(OBJECT_TYPES, np.dtype(object)),
    PACKED_FLOAT4: np.dtype("uint8"),
}
"""The types that can be read. Others are only listed."""

TORCH_NAMES = {
    **{name: name for name in (*_NUMPY, *_ML_DTYPES_IN_TORCH, PACKED_FLOAT4)},
    **{name: name[1:] for name in _QUANTIZED},
}


@cache
def raw_dtype(width: int) -> np.dtype[Any]:
    """A type of that width whose copies keep every bit."""
    return np.dtype(f"u{width}" if width <= 8 else f"V{width}")


def swap_bytes(array: Array) -> None:
    """Reverse the byte order of a contiguous array in place."""
    width = array.itemsize // 2 if array.dtype.kind == "c" else array.itemsize
    array.reshape(-1).view(raw_dtype(width)).byteswap(inplace=True)
