import torch

from opsmith.spec import Case, Spec, tensor


def nibble_sums(words, offsets):
    totals = torch.cat([words.new_zeros(1), words >> 16 & 15]).cumsum(0)
    return totals[offsets.long()].diff()


add_rows = Spec(
    lambda cache, rows, values: cache.index_add_(0, rows, values),
    [
        Case(cache=cache, rows=tensor(30, dtype="int64"), values=tensor(30, 8))
        for cache in (tensor(40, 8), tensor(41, 8).sliced())
    ],
)
sum_nibbles = Spec(nibble_sums, [Case(words=tensor(200), offsets=tensor(9))], ["int32"])
squash = Spec(
    lambda x: (x.tanh(), x.abs(), 1 - x.tanh() ** 2),
    [Case(x=tensor(50)), Case(x=tensor(300), slope=True)],
    backward=lambda grad, slope: {"x": grad * slope},
)
