"""Telling the zeros that pruning has left in a weight from those that an initialiser has."""

from torch import Tensor

#: A dense weight may have this share of zeros, and a pattern for it would only cost memory.
BY_CHANCE = 0.01


def pruned_zeros(parameter: Tensor, kept: Tensor, *, can_learn: bool) -> Tensor:
    """The mask `kept`, without the parameter's zeros if those look like the result of pruning.

    Pruning leaves zeros among trained values. Biases, gates and adapters start as zeros and must still learn,
    as must an identity, or the rows or columns that were added to a trained weight.
    """
    if not parameter.is_floating_point() or parameter.is_sparse or parameter.dim() < 2:
        return kept
    values = parameter.detach().cpu()
    nonzero = kept & (values != 0)
    evidence = kept & ~nonzero
    if evidence.sum() <= BY_CHANCE * values.numel() or not nonzero.any():
        return kept
    if can_learn:
        if values.squeeze().dim() < 2 or ((trained := values[nonzero]) == trained[0]).all():
            return kept
        for axis in (0, 1):
            empty = (~nonzero.movedim(axis, 0).flatten(1).any(1)).nonzero().flatten()
            if len(empty) and empty[-1] - empty[0] == len(empty) - 1:  # one run of them
                evidence = evidence.index_fill(axis, empty, False)
    return nonzero if evidence.sum() > BY_CHANCE * values.numel() else kept
