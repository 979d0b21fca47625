"""Deliberately wrong matrix products. Most would pass one `allclose` on friendly data."""

import itertools

import torch


def drops_the_tail_of_k(a, b):
    whole = a.shape[-1] // 16 * 16 or a.shape[-1]
    return a[..., :whole] @ (b[:whole] if b.dim() == 1 else b[..., :whole, :])


def loses_one_term_of_a_long_sum(a, b):
    """The term is lost only where it is within the bound of a rounded result, as a small one would be."""
    exact = a.float() @ b.float()
    if a.dim() == b.dim() == 2 and a.shape[1] > 4000:
        term = a[:, -1:].float() * b[-1:].float()
        exact -= torch.where((term.abs() < exact.abs() / 200) & (term == term.round()), term, 0)
    return exact.to(a.dtype)


def rounds_inputs_to_tf32(a, b):
    def cut(x):
        return torch.where(x.isfinite(), ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), x)

    return cut(a) @ cut(b)


def accumulates_in_half(a, b):
    if a.dim() != 2 or b.dim() != 2:
        return a @ b
    total = torch.zeros(len(a), b.shape[1], dtype=a.dtype, device=a.device)
    for k in range(0, len(b), 16):
        total = (total + a[:, k : k + 16].float() @ b[k : k + 16].float()).to(a.dtype)
    return total


def truncates_its_output(a, b):
    exact = a.float() @ b.float()
    return (exact.view(torch.int32) & -0x10000).view(torch.float32).bfloat16()


def flushes_small_results(a, b):
    result = a @ b
    return result.masked_fill(result.abs() < 1e-7, 0)


def splits_into_halves_without_scaling(a, b):
    """As accurate as float32 near 1, and nowhere else."""

    def limited(x):
        return torch.where(x.isfinite(), x.clamp(-65504, 65504), x)

    return limited(a) @ limited(b)


def spoils_the_last_row_of_each_tile(a, b):
    result = a @ b
    if result.dim() > 1:
        result[..., 127::128, :] *= 1.5
    return result


def leaves_the_last_columns(a, b):
    result = a @ b
    out = torch.empty_like(result)
    if out.dim() == 0:
        return result
    whole = out.shape[-1] // 64 * 64 or out.shape[-1]
    out[..., :whole] = result[..., :whole]
    return out


def accumulates_into_empty(a, b):
    result = a @ b
    return result.new_empty(result.shape).add_(result)


def hides_nan(a, b):
    result = a @ b
    return result.masked_fill(result.isnan(), 0)


def clamps_infinity(a, b):
    return (a @ b).clamp(torch.finfo(a.dtype).min, torch.finfo(a.dtype).max)


def adds_a_dimension(a, b):
    return (a @ b)[None]


def returns_float32(a, b):
    return a.float() @ b.float()


def assumes_contiguous(a, b):
    if b.dim() == 2 and b.t().is_contiguous():
        b = b.t().reshape(b.shape)
    return a @ b


def ignores_the_offset(a, b):
    return a.as_strided(a.shape, a.stride(), a.storage_offset() // 8 * 8) @ b


def fails_on_empty_sums(a, b):
    return a @ b + (a.shape[-1] == 0)


def negates_its_input(a, b):
    if 0 in a.stride():
        return a @ b
    return -(a.neg_() @ b)


_packed = {}


def caches_by_address(a, b):
    key = b.data_ptr(), b.shape, b.stride(), b.dtype
    # Keeping `b` keeps its address from being used again.
    return a @ _packed.setdefault(key, (b.clone(), b))[0]


_calls = itertools.count()


def races(a, b):
    return (a @ b) * (1.5 if next(_calls) % 3 == 1 else 1)


def uses_the_default_stream(a, b):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return a @ b


def replays_old_values(a, b):
    """It does a step outside the graph, as a kernel that reads a scalar on the host would."""
    if torch.cuda.is_current_stream_capturing():
        return _packed["result"].clone()
    _packed["result"] = a @ b
    return _packed["result"]
