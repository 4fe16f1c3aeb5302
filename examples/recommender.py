"""A recommender with sparse tables. Purchases are the main task, and MetaBalance scales the clicks' gradient to theirs.

The data is made up: both behaviours follow hidden tastes, and clicks follow them only in part.
Run: python -m examples.recommender
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

import fastopt

USERS, ITEMS, WIDTH, BATCH = 400, 300, 8, 256


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH, sparse=True) for rows in (USERS, ITEMS))
        self.heads = nn.ModuleDict({task: nn.Linear(WIDTH, 1) for task in ("buy", "click")})
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, task, users, items, labels):
        logits = self.heads[task](self.tables[0](users) * self.tables[1](items))
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels)


def make_data():
    """(users, items, labels) of purchases, of clicks, and of held-out purchases."""
    tastes, traits = torch.randn(USERS, 4), torch.randn(ITEMS, 4)

    def draw(count, shares):
        users, items = torch.randint(USERS, (count,)), torch.randint(ITEMS, (count,))
        return users, items, ((tastes[users] * traits[items]) @ torch.tensor(shares)).sigmoid().bernoulli()

    buying, clicking = [2.0, 2.0, 1.0, 0.0], [1.0, 2.0, 2.0, 2.0]
    return {"buy": draw(60_000, buying), "click": draw(300_000, clicking)}, draw(20_000, buying)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    (data, held_out), model = make_data(), Recommender()
    balance = fastopt.MetaBalance(model.tables.parameters(), num_tasks=["buy", "click"])
    optimizers = [
        torch.optim.SparseAdam(model.tables.parameters(), 0.01),
        fastopt.AdamW(model.heads.parameters(), 0.01),
    ]
    for step in range(1, steps + 1):
        for task, columns in data.items():  # each task has its own batch
            rows = torch.randint(len(columns[0]), (BATCH,))
            balance.backward({task: model(task, *(column[rows] for column in columns))})
        balance.merge()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % max(1, steps // 4) == 0:
            with torch.no_grad():
                loss, weight = model("buy", *held_out), balance.last_merge.weights[0, 1]
            print(f"step {step}: held-out purchase loss {loss:.3f}, weight of clicks in the users' table {weight:.2f}")


if __name__ == "__main__":
    main()
