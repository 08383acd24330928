"""What the tracer knows about operations by name. One that is not listed is still traced, by replaying it."""

import functools
import re


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "remainder": "%", "fmod": "%"}

# Each result element comes from the same element of every operand, and none is selected away.
POINTWISE = frozenset(SYMBOLS) | _names("""
    abs acos acosh addcdiv addcmul asin asinh atan atan2 atanh cos cosh digamma entr erf erfc erfcx erfinv exp exp2
    expm1 gelu i0 i1 lerp lgamma log log10 log1p log2 logaddexp logit mish ndtri neg reciprocal rsqrt rsub sigmoid
    silu sin sinh softplus sqrt square tan tanh xlog1py xlogy
""")
# Those among them that have poles or a limited domain.
PARTIAL = _names("acos acosh addcdiv asin atanh div erfinv log log10 log1p log2 logit pow reciprocal rsqrt sqrt xlogy")
CASTS = _names("to _to_copy type type_as half bfloat16 float double")
PRODUCTS = _names("matmul mm bmm mv dot addmm addmv baddbmm linear einsum")
SUMS = _names("sum mean nansum nanmean")
SOFTMAXES = _names("softmax log_softmax _softmax _log_softmax")
# An inf that these make from finite operands, with no zero to divide by, is an overflow.
GROWING = (CASTS | PRODUCTS | SUMS) | _names("""
    add sub rsub mul div reciprocal pow square exp exp2 expm1 cosh sinh erfcx i0 i1 addcmul copy prod cumprod cumsum
    norm vector_norm var std mse_loss convolution conv1d conv2d conv3d matrix_exp
""")
# These only place numbers, so an inf or NaN that is new in their result was written there on purpose.
FILLS = _names("""
    tensor as_tensor asarray new_tensor scalar_tensor full full_like new_full fill fill_diagonal masked_fill
    index_fill where setitem index_put scatter pad threshold
""")
KEEP_STATISTICS = _names("batch_norm instance_norm")  # and update them in place, though their names do not say so
UNINITIALISED = _names("empty empty_like new_empty empty_strided empty_permuted")
# These drop elements, which then get a zero gradient.
BRANCHES = _names("where masked_fill setitem index_put nan_to_num safe.where safe.piecewise")
SELECTIONS = BRANCHES | _names("""
    index select narrow gather index_select masked_select take take_along_dim nll_loss cross_entropy nansum nanmean
    triu tril diag diagonal
""")
RESHAPES = _names("""
    view view_as reshape flatten unflatten squeeze unsqueeze transpose permute t T mT contiguous clone detach chunk
    split unbind cat stack real imag
""")

_TENSOR_VIEWS = _names("T mT H mH real imag data")
_NOT_OPERATIONS = _names("""
    requires_grad_ detach_ share_memory_ retain_grad register_hook size dim numel stride item tolist numpy
    is_floating_point is_complex is_contiguous untyped_storage data_ptr __set__ __delete__ __len__ __repr__
    __format__ __bool__ __float__ __int__ __index__ __hash__ __deepcopy__ __reduce_ex__ __array__ _set_grad_enabled
""")
_ARITHMETIC = "add|sub|mul|truediv|div|floordiv|mod|pow|matmul|and|or|xor"
_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **{"multiply": "mul", "subtract": "sub", "negative": "neg", "mod": "remainder", "getitem": "index"},
    **{f"arc{name}": f"a{name}" for name in ("cos", "sin", "tan", "tan2", "cosh", "sinh", "tanh")},
    **{"multi_head_attention_forward": "MultiheadAttention", "log_sigmoid": "logsigmoid", "expit": "sigmoid"},
}


def raw_name(func: object) -> str | None:
    """The name of a function that torch hands to a mode, or None if it computes nothing."""
    name = getattr(func, "__name__", "call")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "")
        return name if name in _TENSOR_VIEWS else None
    return None if name in _NOT_OPERATIONS else name


@functools.cache
def parse(raw: str) -> tuple[str, bool]:
    """The name that users know an operation by, and whether it writes into its first argument."""
    if operator := re.fullmatch(f"__([ri]?)({_ARITHMETIC})__", raw):
        name, in_place = operator[2], operator[1] == "i"
    elif raw.startswith("__"):
        name, in_place = raw.strip("_"), raw == "__setitem__"
    else:
        name = re.sub(r"^(linalg_|special_|fft_|_foreach_)|\..*", "", raw)
        name, in_place = name.removesuffix("_"), name.endswith("_")
    return _ALIASES.get(name, name), in_place


@functools.cache
def may_be_random(name: str) -> bool:
    words = "rand|dropout|attention|normal$|uniform|bernoulli|nomial|exponential|cauchy|geometric|poisson|gumbel"
    return bool(re.search(f"{words}|sample|standard_gamma|rrelu|rnn|lstm|gru|fractional|lowrank", name, re.IGNORECASE))
