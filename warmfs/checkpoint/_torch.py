"""Tells torch tensors apart, and converts them to and from arrays. torch is imported late."""

import sys
from typing import Any

from warmfs.checkpoint._types import DTYPES, TORCH_NAMES, Array, raw_dtype


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = "torch.save files and torch tensors need PyTorch: pip install torch"
        raise ModuleNotFoundError(message, name="torch") from None
    return torch


def torch_dtype(type_name: str) -> Any:
    """None if the installed torch has no such type."""
    return getattr(import_torch(), TORCH_NAMES.get(type_name, ""), None)


def from_array(array: Array, type_name: str) -> Any:
    """A tensor over the array's memory."""
    if array.dtype.isbuiltin != 1:  # torch knows ml_dtypes' types, but not as NumPy's.
        array = array.view("int16" if array.itemsize == 2 else "uint8")
    tensor, dtype = import_torch().from_numpy(array), torch_dtype(type_name)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def to_array(tensor: Any, type_name: str) -> Array:
    """An array over the memory of a dense tensor."""
    dtype = DTYPES[type_name]
    if dtype.kind != "c":
        tensor = tensor.view(torch_dtype(raw_dtype(dtype.itemsize).name.replace("uint", "int")))
    array: Array = tensor.resolve_conj().numpy().view(dtype)
    return array


def is_dense(tensor: Any) -> bool:
    """Whether the tensor's values are just its storage's bytes."""
    torch = import_torch()
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and type_name_of(tensor) in DTYPES
    )


def is_plain(tensor: Any) -> bool:
    """Whether the tensor is one run of bytes in this process's memory."""
    return bool(is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous())


def is_tensor(value: object) -> bool:
    """Whether it is a torch tensor. This does not import torch."""
    return "torch" in sys.modules and bool(import_torch().is_tensor(value))


def type_name_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
