"""python client.py SITE [ADDRESS]"""

import sys

from rings import Rings, points, train

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

model = Rings()
inputs, targets = points(site)

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(model):
        train(model, inputs, targets, round_.config)
        round_.submit(num_examples=len(targets))

inputs, targets = points(101)
print(f"accuracy {(model(inputs).argmax(1) == targets).float().mean():.3f}")
