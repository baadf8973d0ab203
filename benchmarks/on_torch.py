"""A workload in PyTorch: eager, with the fused Adam, channels last and Keras's initial scales."""

from collections.abc import Callable

import torch
from torch import nn
from workloads import Workload


class LastState(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[1][0][0]


def layer_of(layer, shape):
    match layer:
        case ("dense", units):
            return nn.Linear(shape[0], units)
        case ("conv", filters):
            return nn.Conv2d(shape[2], filters, 3)
        case ("batch_norm",):
            return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[-1])
        case ("dropout", keep):
            return nn.Dropout(1 - keep)
        case ("lstm", units):
            return LastState(shape[1], units, batch_first=True)
        case ("embedding", rows, width):
            return nn.Embedding(rows, width)
    return {"relu": nn.ReLU(), "pool": nn.MaxPool2d(2), "flatten": nn.Flatten()}[layer[0]]


def trainer(workload: Workload) -> Callable[[int], float]:
    torch.manual_seed(0)
    model = nn.Sequential(*(layer_of(*pair) for pair in workload.layers()))
    for layer in model:
        for name, weight in layer.named_parameters():
            if isinstance(layer, nn.Embedding):
                nn.init.uniform_(weight, -0.05, 0.05)
            elif weight.ndim > 1:
                nn.init.xavier_uniform_(weight)
            elif "bias" in name:
                nn.init.zeros_(weight)
    x, y = map(torch.from_numpy, workload.data())
    images = x.ndim == 4
    model = model.to(memory_format=torch.channels_last) if images else model
    y = y.long() if workload.classes else y
    loss_of = nn.CrossEntropyLoss() if workload.classes else nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def train(epochs: int) -> float:
        for _ in range(epochs):
            total = 0.0
            for rows in torch.randperm(len(x)).split(workload.batch_size):
                optimizer.zero_grad()
                loss = loss_of(model(x[rows].permute(0, 3, 1, 2) if images else x[rows]), y[rows])
                loss.backward()
                optimizer.step()
                total += loss.item()
        return total / workload.steps

    return train
