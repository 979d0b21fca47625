"""A small transformer, compiled with backend="opsmith": what is taken, and a few training steps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import opsmith

TOKENS, WIDTH, HEADS = 32, 64, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.up = (nn.Linear(WIDTH, 4 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.before_mlp(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), Block(), nn.Linear(WIDTH, TOKENS)).to(device)
    text = (torch.randint(TOKENS, (8, 1)) + torch.arange(17)).to(device) % TOKENS  # it learns to count
    with torch.no_grad():
        print(opsmith.partition_report(model, text[:, :-1]))

    compiled = torch.compile(model, backend="opsmith")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(21):
        loss = functional.cross_entropy(compiled(text[:, :-1]).mT, text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
