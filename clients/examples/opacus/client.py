"""python client.py SITE [ADDRESS]: each patient is protected, from the server too (DP-SGD)."""

import sys

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset
from wards import AGES, SIZES, make_model, patients

import fedserve

BUDGET, DELTA, PLANNED_ROUNDS = 3.0, 1e-5, 15

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

model, own = make_model(), TensorDataset(*patients(SIZES[site], AGES[site]))
engine = PrivacyEngine(accountant="rdp")  # in earnest, add secure_mode=True
private, optimizer, batches = engine.make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.3),
    data_loader=DataLoader(own, batch_size=128),
    target_epsilon=BUDGET,
    target_delta=DELTA,
    epochs=PLANNED_ROUNDS,
    max_grad_norm=1.0,
)

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for count, round_ in enumerate(client.rounds(private)):
        if count >= PLANNED_ROUNDS:  # the budget is the site's own, whatever the server asks
            round_.decline("its privacy budget is spent")
            continue
        for inputs, targets in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(private(inputs), targets).backward()
            optimizer.step()
        # No loss among the metrics: the noise would not cover it.
        round_.submit(num_examples=len(own), metrics={"epsilon": engine.get_epsilon(DELTA)})

torch.manual_seed(0)
inputs, targets = patients(5000)
with torch.no_grad():
    print(f"accuracy {(private.eval()(inputs).argmax(1) == targets).float().mean():.3f}")
