"""Which dtype an operation computes in and returns, and the checks that several share."""

import torch
from torch import Tensor


def as_floats(*values: Tensor | float) -> list[Tensor]:
    """Tensors of the one float dtype that torch's promotion gives; numbers go to the tensors' device."""
    for value in values:
        if not isinstance(value, (Tensor, int, float)) or (isinstance(value, Tensor) and value.is_complex()):
            raise TypeError(f"expected a real tensor or number, got {describe(value)}")
    tensors = [value for value in values if isinstance(value, Tensor)]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    # As in torch, a 0-dim tensor does not widen one that has dimensions.
    deciding = [tensor for tensor in floats if tensor.ndim] or floats
    dtype = deciding[0].dtype if deciding else torch.get_default_dtype()
    for tensor in deciding[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    device = ([tensor for tensor in tensors if tensor.ndim] or tensors)[0].device if tensors else None
    return [
        value.to(value.device if value.ndim else device, dtype)
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=dtype, device=device)
        for value in values
    ]


def widen(x: Tensor) -> Tensor:
    """At least float32: float16 overflows at 65504, and a bfloat16 sum of ones stalls at 256."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def require_mask(name: str, mask: object) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"{name} must be a bool tensor, got {describe(mask)}")


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"{type(value).__name__} {value!r:.60}"
