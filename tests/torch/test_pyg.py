"""Opsmith's graph layers against PyTorch Geometric's own."""

import copy
import gc
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opsmith as ops
from opsmith._torch import edge_index as kept_graphs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
geometric = pytest.importorskip("torch_geometric.nn")
pyg = pytest.importorskip("opsmith.pyg")

NODES, TARGETS, WIDTH = 23, 14, 6


def edges(device, sources=NODES, targets=NODES, count=90):
    """With duplicates, a repeated self-loop, and a last node that has no edge."""
    drawn = torch.stack([torch.randint(size - 1, [count]) for size in (sources, targets)])
    return torch.cat([drawn, drawn[:, :5], torch.tensor([[2, 4, 4], [2, 4, 4]])], 1).to(device)


def features(device, nodes=NODES, width=WIDTH):
    return torch.randn(nodes, width, dtype=torch.float64, device=device, requires_grad=True)


def twins(name, device, *arguments, **options):
    theirs, ours = (
        getattr(module, name)(*arguments, **options).to(device, torch.float64) for module in (geometric, pyg)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.namespaces.add(function.namespace)
        return function(*args, **(kwargs or {}))


def expect_the_same(ours, theirs, *arguments, served=True, **options):
    """Both draw the same random numbers, so dropout must agree too."""
    leaves = torch.utils._pytree.tree_leaves((arguments, options))
    inputs = [each for each in leaves if isinstance(each, torch.Tensor) and each.requires_grad]
    found = []
    for layer in (ours, theirs):
        torch.manual_seed(1)
        out = layer(*arguments, **options)
        loss = (out[0] if isinstance(out, tuple) else out).sin().sum()
        wanted = [*inputs, *layer.parameters()]
        found.append((out, torch.autograd.grad(loss, wanted, allow_unused=True, retain_graph=True)))
    torch.testing.assert_close(*found)
    with Operators() as seen:
        ours(*arguments, **options)
    assert ("opsmith" in seen.namespaces) == served


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"improved": True, "bias": False},
        {"add_self_loops": False},
        {"normalize": False, "aggr": "mean"},
        {"cached": True},
        {"flow": "target_to_source"},
    ],
    ids=str,
)
def test_gcn(device, options, weighted):
    ours, theirs = twins("GCNConv", device, WIDTH, 5, **options)
    for _ in range(2):  # A cached layer goes on with the first graph.
        edge_index = edges(device, count=60)[:, :-1]  # Which of two loops' weights PyG keeps is undefined.
        weights = torch.rand(edge_index.shape[1], dtype=torch.float64, device=device)
        edge_index[1, :-2] += edge_index[0, :-2] == edge_index[1, :-2]
        expect_the_same(
            ours, theirs, features(device), edge_index, weights.requires_grad_() if weighted else None
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"aggr": "sum", "normalize": True},
        {"aggr": "max", "root_weight": False},
        {"aggr": "min", "bias": False},
        {"project": True},
        {"project": True, "flow": "target_to_source"},
        {"flow": "target_to_source"},
    ],
    ids=str,
)
def test_sage(device, options):
    ours, theirs = twins("SAGEConv", device, WIDTH, 5, **options)
    for edge_index in (edges(device), edges(device)[:, :0]):
        expect_the_same(ours, theirs, features(device), edge_index)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 3, "residual": True},
        {"heads": 3, "concat": False, "bias": False, "negative_slope": 1e-5},
        {"heads": 3, "add_self_loops": False},
        {"heads": 3, "dropout": 0.4},
        {"flow": "target_to_source"},
    ],
    ids=str,
)
def test_gat(device, options):
    ours, theirs = twins("GATConv", device, WIDTH, 5, **options)
    for edge_index in (edges(device), edges(device)[:, :0]):
        expect_the_same(ours, theirs, features(device), edge_index)
    expect_the_same(ours.eval(), theirs.eval(), features(device), edges(device))


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv"])
def test_bipartite_sizes(device, name):
    ours, theirs = twins(name, device, (WIDTH, 3), 5)
    sources, targets, edge_index = (
        features(device),
        features(device, TARGETS, 3),
        edges(device, NODES, TARGETS),
    )
    expect_the_same(ours, theirs, (sources, targets), edge_index)
    expect_the_same(ours, theirs, (sources, targets), edge_index, size=(NODES, TARGETS))
    expect_the_same(ours, theirs, (sources, None), edge_index, size=(NODES, TARGETS))
    expect_the_same(ours, theirs, (sources, None), edge_index)
    with pytest.raises(ValueError, match="but expected size"):
        ours((sources, targets), edge_index, size=(NODES, TARGETS + 1))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_is_not_served_runs_the_original(device):
    x, edge_index = features(device), edges(device)
    for options in ({"aggr": ["mean", "max"]}, {"aggr": "softmax"}):
        expect_the_same(*twins("SAGEConv", device, WIDTH, 5, **options), x, edge_index, served=False)
    layers = twins("GATConv", device, WIDTH, 5, edge_dim=2)
    expect_the_same(*layers, x, edge_index, features(device, edge_index.shape[1], 2), served=False)
    expect_the_same(*layers, x, edge_index, return_attention_weights=True, served=False)
    layers = twins("GCNConv", device, WIDTH, 5)
    expect_the_same(*layers, torch.stack([x, 2 * x]), edge_index, served=False)
    adjacency = torch.sparse_coo_tensor(edge_index, x.new_ones(edge_index.shape[1]), (NODES, NODES))
    expect_the_same(*layers, x, adjacency.to_sparse_csr(), served=False)
    for layer in layers:
        layer.register_message_forward_hook(lambda _layer, _inputs, messages: 2 * messages)
    expect_the_same(*layers, x, edge_index, served=False)


def test_a_subclass_keeps_its_own_message():
    class Ours(pyg.SAGEConv):
        def message(self, x_j):
            return 2 * x_j

    class Theirs(geometric.SAGEConv):
        message = Ours.message

    ours, theirs = Ours(WIDTH, 5).double(), Theirs(WIDTH, 5).double()
    ours.load_state_dict(theirs.state_dict())
    expect_the_same(ours, theirs, features("cpu"), edges("cpu"), served=False)


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT"])
def test_convert_keeps_a_models_state(device, name):
    theirs = getattr(geometric, name)(WIDTH, 8, num_layers=2).to(device, torch.float64)
    ours = copy.deepcopy(theirs)
    parameters = list(ours.parameters())
    assert pyg.convert(ours) is ours
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert all(before is after for before, after in zip(parameters, ours.parameters(), strict=True))
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        expect_the_same(model, theirs, features(device), edges(device))


@pytest.mark.parametrize("options", [{}, {"aggr": "sum", "flow": "target_to_source"}], ids=str)
def test_a_sampled_graph_is_sorted_only_once_it_is_reused(device, options, monkeypatch):
    (ours, theirs), x, edge_index = (
        twins("SAGEConv", device, WIDTH, 5, **options),
        features(device),
        edges(device),
    )
    made, original = [], kept_graphs.coo_structures
    monkeypatch.setattr(kept_graphs, "coo_structures", lambda *given: made.append(1) or original(*given))
    monkeypatch.setattr(pyg, "_FASTER_ON", (device,))
    expect_the_same(ours, theirs, x, edge_index)
    edge_index.data.copy_(edges(device))
    expect_the_same(ours, theirs, x, edge_index)
    expect_the_same(
        *twins("SAGEConv", device, (WIDTH, 3), 5),
        (x, features(device, TARGETS, 3)),
        edges(device, NODES, TARGETS),
    )
    assert not made
    with ops.deterministic():
        ours(x, edges(device))
    assert len(made) == 1
    for _ in range(32):
        torch.testing.assert_close(ours(x, edge_index), theirs(x, edge_index))
    assert len(made) == 2
    with pytest.raises(IndexError, match=f" node {NODES}, but"):
        ours(x, torch.tensor([[0, 1], [0, NODES]], device=device))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_a_graph_is_prepared_once_and_follows_any_change(device, name, monkeypatch):
    monkeypatch.setattr(pyg, "_MOST_SCATTERED", 0)
    (ours, theirs), x, edge_index = twins(name, device, WIDTH, 5), features(device), edges(device)
    made, original = [], kept_graphs.coo_structures
    monkeypatch.setattr(kept_graphs, "coo_structures", lambda *given: made.append(1) or original(*given))
    with torch.inference_mode():
        ours(x, edge_index)
    expect_the_same(ours, theirs, x, edge_index)
    assert len(made) == 1
    for target in (edge_index, edge_index.data):
        target.copy_((target + 1) % NODES)
        expect_the_same(ours, theirs, x, edge_index)
    key = id(edge_index)
    del edge_index, target
    gc.collect()
    assert len(made) == 3 and key not in kept_graphs._kept


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_autocast_gives_the_originals_dtype_and_values(device, name):
    ours, theirs = (layer.float() for layer in twins(name, device, WIDTH, 5))
    arguments = features(device).float(), edges(device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(*arguments), theirs(*arguments))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_a_compiled_layer_takes_new_graphs_with_no_break(device, name):
    ours, theirs = twins(name, device, WIDTH, 5)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for nodes, count in ((NODES, 90), (40, 200)):
        x, edge_index = features(device, nodes), edges(device, nodes, nodes, count)
        results = compiled(x, edge_index), theirs(x, edge_index)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in results))


def test_an_edge_out_of_range_is_named(device):
    with pytest.raises(IndexError, match=f"SAGEConv: edge_index has the target node {NODES}, but"):
        ops.pyg.SAGEConv(WIDTH, 5).to(device).double()(
            features(device), torch.tensor([[0, 1], [0, NODES]], device=device)
        )


@pytest.mark.gpu
def test_a_captured_layer_follows_its_edges():
    (ours, theirs), x, edge_index = (
        twins("SAGEConv", "cuda", WIDTH, 5),
        features("cuda").detach(),
        edges("cuda"),
    )
    with torch.no_grad():
        ours(x, edge_index)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = ours(x, edge_index)
        edge_index.copy_(edges("cuda"))
        graph.replay()
        torch.testing.assert_close(out, theirs(x, edge_index))


@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv"])
def test_large_float32_products_run_on_opsmith_unless_they_are_hooked(device, monkeypatch, name):
    calls, linear = [], pyg.linear
    monkeypatch.setattr(pyg, "_FASTER_ON", (device,))
    monkeypatch.setattr(pyg, "_LARGE_PRODUCT", 0)
    monkeypatch.setattr(pyg, "linear", lambda *given, **options: calls.append(1) or linear(*given, **options))
    ours, theirs = (layer.float() for layer in twins(name, device, WIDTH, 4))
    x, graph = (features(device).detach().float() / 8).requires_grad_(), edges(device)
    expect_the_same(ours, theirs, x, graph)
    assert calls
    calls.clear()
    for layer in ours.children():
        layer.register_forward_hook(lambda *_: None)
    ours(x, graph)
    assert not calls
