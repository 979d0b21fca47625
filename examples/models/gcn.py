"""A two-layer graph convolutional network that learns to predict a graph's edges.

Usage: python examples/models/gcn.py GRAPH [STEPS]. GRAPH is a square matrix that `opsmith.sparse.load` reads.
"""

import sys

import torch
from torch import Tensor, nn

import opsmith
from opsmith.sparse import Matrix


class Gcn(nn.Module):
    def __init__(self, nodes: int, width: int = 64) -> None:
        super().__init__()
        self.features = nn.Parameter(torch.randn(nodes, width))  # a graph file holds none, so they are learnt
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width // 2)

    def forward(self, graph: Matrix) -> Tensor:
        x = opsmith.spmm(graph, self.features)
        x = opsmith.linear(x, self.first.weight, self.first.bias, activation="relu")
        return opsmith.spmm(graph, opsmith.linear(x, self.second.weight, self.second.bias))


def matrix_of(pairs: Tensor, nodes: int, values: Tensor | None = None) -> Matrix:
    values = torch.ones(pairs.shape[1], device=pairs.device) if values is None else values
    return opsmith.sparse.coo(pairs[0], pairs[1], values, (nodes, nodes))


def normalised(edges: Tensor, nodes: int) -> Matrix:
    """Both directions and a loop at each node, divided by the root of the degree at each end."""
    loops = torch.arange(nodes, device=edges.device).expand(2, -1)
    pairs = torch.cat([edges, edges.flip(0), loops], dim=1)
    return matrix_of(pairs, nodes, pairs[0].bincount().rsqrt()[pairs].prod(0))


def scores(pairs: Matrix, embeddings: Tensor) -> Tensor:
    return opsmith.sddmm(pairs, embeddings, embeddings.T).values


def main(path: str, steps: int = 100) -> float:
    """Gives the chance that an edge that was held out scores above a random pair of nodes."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loaded = opsmith.sparse.load(path)
    nodes = max(loaded.shape)
    indptr, columns = (torch.tensor(x.tolist(), device=device) for x in (loaded.indptr, loaded.indices))
    edges = torch.stack([torch.repeat_interleave(indptr.diff()), columns]).sort(0).values.unique(dim=1)
    edges = edges[:, torch.randperm(edges.shape[1])]
    held_out, known = edges.tensor_split([edges.shape[1] // 10], dim=1)

    graph, real = normalised(known, nodes), matrix_of(known, nodes)
    model = Gcn(nodes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(steps):
        embeddings, invented = model(graph), matrix_of(torch.randint_like(known, nodes), nodes)
        softplus = nn.functional.softplus
        loss = softplus(-scores(real, embeddings)).mean() + softplus(scores(invented, embeddings)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with torch.no_grad():
        embeddings = model(graph)
        true, false = (
            scores(matrix_of(x, nodes), embeddings) for x in (held_out, torch.randint_like(held_out, nodes))
        )
    area = torch.searchsorted(false.sort().values, true).float().mean().item() / len(false)
    print(f"area under the ROC curve, on {len(true)} edges that were held out: {area:.3f}")
    return area


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
