"""One DistributedDataParallel step on two ranks, whose gradients are compared with plain PyTorch's."""

import copy
import tempfile
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import opsmith

RANKS = 2


def step(rank: int, meeting_place: str) -> None:
    gpus = torch.cuda.device_count()
    device = f"cuda:{rank % gpus}" if gpus else "cpu"
    backend = "nccl" if gpus >= RANKS else "gloo"  # NCCL wants a GPU for each rank
    distributed.init_process_group(backend, meeting_place, rank=rank, world_size=RANKS)
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10)).to(device)
    images, labels = torch.randn(16, 3, 8, 8).to(device), torch.randint(10, (16,)).to(device)

    model = DistributedDataParallel(copy.deepcopy(plain))
    with opsmith.use() as usage:
        loss = nn.functional.cross_entropy(model(images.chunk(RANKS)[rank]), labels.chunk(RANKS)[rank])
        loss.backward()

    nn.functional.cross_entropy(plain(images), labels).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
    print(f"rank {rank}: {usage}. The gradients match PyTorch's on the whole batch.", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(step, (Path(folder, "ranks").as_uri(),), RANKS)
