"""python client.py SITE [ADDRESS]: a personal model too (Ditto; Li et al., 2021)."""

import copy
import sys

import torch
from habits import load_data, make_model, train

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

torch.manual_seed(site)
model, own, held_out = make_model(), load_data(site, 60), load_data(site, 2000)
personal = copy.deepcopy(model)  # it never leaves this site


def accuracy(judged: torch.nn.Module) -> float:
    inputs, targets = held_out
    return float((judged(inputs).argmax(1) == targets).float().mean())


def evaluate(shared: torch.nn.Module) -> dict[str, float]:
    return {"accuracy": accuracy(shared), "personal_accuracy": accuracy(personal)}


with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(model, evaluate=evaluate):
        train(personal, *own, round_.config, towards=model)
        train(model, *own, round_.config)
        round_.submit(num_examples=len(own[1]))

print(f"personal {accuracy(personal):.3f} shared {accuracy(model):.3f}")
