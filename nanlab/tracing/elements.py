"""Finding, counting and printing the elements of a tensor that are not finite."""

import cmath
import math
from typing import Literal

import torch
from torch import Tensor

from nanlab.tracing import internals
from nanlab.tracing.graph import WINDOW_COLUMNS, WINDOW_ROWS, Counts, Snapshot

Kind = Literal["nan", "inf", "any"]  # gradients use "any": an inf that turns into NaN is still the same fault
Index = tuple[int, ...]

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}


def can_be_bad(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOATS and internals.has_memory(tensor)


def readable(tensor: Tensor) -> Tensor:
    """The tensor without its graph, or the stored values of a sparse or nested one."""
    if tensor.layout is not torch.strided and not tensor.is_mkldnn:
        return internals.stored_values(tensor.detach())
    return tensor.detach() if tensor.requires_grad else tensor


def kinds_in(tensor: Tensor) -> tuple[Kind, ...]:
    """Which of inf and NaN a tensor holds. A finite tensor costs one pass."""
    if not can_be_bad(tensor):
        return ()
    tensor = tensor.detach()
    if cmath.isfinite(tensor.sum().item()):
        return ()
    if tensor.is_complex():
        return tuple(kind for kind in ("inf", "nan") if mask_of(kind, tensor).any())
    largest = tensor.amax().item()
    if math.isnan(largest):
        return ("nan",) if math.isfinite(tensor.nansum().item()) or not tensor.isinf().any() else ("inf", "nan")
    return ("inf",) if math.isinf(largest) or math.isinf(tensor.amin().item()) else ()  # else only the sum overflowed


def mask_of(kind: Kind, tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if kind == "nan":
        return tensor.isnan()
    if kind == "any":
        return (tensor * 0).isnan()  # half the work of isfinite
    return tensor.isinf() & ~tensor.isnan() if tensor.is_complex() else tensor.isinf()


def first_true(mask: Tensor) -> int:
    """The position of the first True in the flattened mask."""
    return int(mask.reshape(-1).to(torch.uint8).argmax())


def unravel(position: int, shape: tuple[int, ...]) -> Index:
    index = []
    for size in reversed(shape):
        position, within = divmod(position, size)
        index.append(within)
    return tuple(reversed(index))


def element_at(tensor: Tensor, index: Index) -> float | complex | None:
    """The element that broadcasting would bring to this index, or None if the shapes do not fit."""
    if tensor.dim() > len(index):
        return None
    own = tuple(0 if size == 1 else i for size, i in zip(tensor.shape, index[len(index) - tensor.dim() :], strict=True))
    return tensor[own].item() if all(i < size for i, size in zip(own, tensor.shape, strict=True)) else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number(value: float | complex, digits: int = 4) -> str:
    if isinstance(value, complex):
        return f"({value.real + 0:.{digits}g}{value.imag + 0:+.{digits}g}j)"
    return f"{value + 0:.{digits}g}"  # adding 0 drops the sign of -0


def count_bad(tensor: Tensor) -> int:
    """How many elements are inf or NaN."""
    # In pieces, so that the temporaries of an embedding's gradient stay in the cache.
    return sum(int(torch.count_nonzero(piece * 0)) for piece in tensor.reshape(-1).split(1 << 16))


def counts_of(tensor: Tensor) -> Counts:
    zero, kinds = tensor.numel() - int(torch.count_nonzero(tensor)), kinds_in(tensor)
    bad = count_bad(tensor) if kinds else 0
    inf = int(torch.count_nonzero(mask_of("inf", tensor))) if len(kinds) == 2 else bad * ("inf" in kinds)
    neginf = int(torch.count_nonzero(tensor.isneginf())) if inf and not tensor.is_complex() else 0
    return Counts(zero, tensor.numel() - zero - bad, inf - neginf, neginf, bad - inf)


def first_bad(tensor: Tensor) -> Index:
    """The index of the first inf or NaN of a tensor that has one."""
    pieces = tensor.reshape(-1).split(1 << 16)
    n = next(n for n, piece in enumerate(pieces) if kinds_in(piece))
    return unravel((n << 16) + first_true(mask_of("any", pieces[n])), tuple(tensor.shape))


def snapshot(tensor: Tensor, focus: Index) -> Snapshot:
    """Counts, and the window that is centred on the focus."""
    shape, corner = tuple(tensor.shape), list(focus)
    window: tuple[tuple[float | complex, ...], ...] = ()
    if tensor.numel():
        cut: list[int | slice] = list(focus)
        for dim, extent in zip(reversed(range(len(shape))), (WINDOW_COLUMNS, WINDOW_ROWS), strict=False):
            corner[dim] = max(0, min(focus[dim] - extent // 2, shape[dim] - extent))
            cut[dim] = slice(corner[dim], corner[dim] + extent)
        rows = torch.atleast_2d(tensor[tuple(cut)]).tolist()
        window = tuple(tuple(x if isinstance(x, complex) else float(x) for x in row) for row in rows)
    return Snapshot(shape, dtype_name(tensor.dtype), counts_of(tensor), window, tuple(corner))


def describe(tensor: Tensor) -> str:
    """A tiny tensor in full; a larger one by its shape, its range and its inf and NaN."""
    tensor = tensor.detach()
    if tensor.numel() <= 6:
        return f"{_nested(tensor.tolist())} ({dtype_name(tensor.dtype)})"
    parts, counts = [], counts_of(tensor)
    if counts.zero + counts.finite and not tensor.is_complex():
        finite = tensor[tensor.isfinite()] if counts.zero + counts.finite < tensor.numel() else tensor
        parts.append(f"from {number(finite.min().item())} to {number(finite.max().item())}")
    parts += [f"{n} {name}" for n, name in ((counts.posinf, "inf"), (counts.neginf, "-inf"), (counts.nan, "NaN")) if n]
    if counts.zero + counts.finite < tensor.numel():
        parts.append(f"first at {list(first_bad(tensor))}")
    return ", ".join([f"shape {list(tensor.shape)}", dtype_name(tensor.dtype), *parts])


def _nested(values: list | float) -> str:
    return f"[{', '.join(map(_nested, values))}]" if isinstance(values, list) else number(values)
