"""The generated inputs behind the stored files. Never change one: the stored answers are for these."""

import numpy as np
import pandas as pd
from torch import nn


class MeanOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Embedding(32, 2)

    def forward(self, batch):
        mask = batch["mask"]["ids"][..., None]
        return (self.scores(batch["ids"]) * mask).sum(1) / mask.sum(1)


def series():
    rng = np.random.default_rng(0)
    xs = [(rng.normal(size=(2, n)) + n % 2).astype("f") for n in range(10, 60)]
    return xs, ["odd" if x.shape[1] % 2 else "even" for x in xs]


def long_table():
    parts = [
        {"id": at, "t": range(x.shape[1]), "a": x[0], "b": x[1], "y": y} for at, (x, y) in enumerate(zip(*series()))
    ]
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True)


def hourly_table():
    "The long table with dates, a gap, a categorical channel and static values."
    table = long_table().drop(index=3)
    table["t"] = pd.to_datetime(table.t, unit="h", origin="2024-03-01")
    return table.assign(
        age=30 + table.id, site=table.id.mod(2).map({0: "east", 1: "west"}), high=table.a.gt(1).map(str)
    )


def token_dicts():
    return [({"ids": np.arange(n)}, n % 2) for n in range(2, 22)]


def tone(at):
    return 0.5 * np.sin(np.arange(1000 + 100 * at) * (0.3 + at % 2))


def clicks():
    pairs = [(user, item) for user in range(20) for item in range(30) if (user + item) % 3 == 0]
    return pd.DataFrame(pairs, columns=["user", "item"]).assign(time=range(len(pairs)))


def checkpoint_tasks():
    "Name: (items, targets, model, config). The same call must load the weights that `learn.save` wrote."
    xs, ys = series()
    small, many_scales = {"channels": (4, 4)}, [x * np.float32(10.0 ** (at % 7 - 3)) for at, x in enumerate(xs)]
    return {
        "weights_default": (xs, ys, None, None),
        "weights_step_values": (xs, [x[0] / 2 for x in xs], None, small),
        "weights_cnn": (xs, ys, "cnn", small),
        "weights_rnn": (xs, ys, "rnn", {"n_hidden": 4}),
        "weights_transformer": (xs, ys, "transformer", {"n_hidden": 8}),
        "weights_many_scales": (many_scales, ys, None, small),
        "weights_large_target": (xs, [5000.5 + x.shape[1] for x in xs], None, small),
    }
