"""python client.py SITE [ADDRESS]: a plain PyTorch loop on a third of the Fashion-MNIST sample."""

import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

import fedserve
from fedserve.tasks.fashion_mnist import make_mini_task

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

task = make_mini_task(seed=0)
model, data = task.model, task.data()
mine = TensorDataset(*(torch.tensor(array[site::3]) for array in data.train))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(model):
        model.train()
        for images, labels in DataLoader(mine, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        round_.submit(num_examples=len(mine))

images, labels = map(torch.tensor, data.test)
print(f"accuracy {(model.eval()(images).argmax(1) == labels).float().mean():.3f}")
