"""A site: python client.py NAME"""

import sys

from my_task import load_data, make_model, train

import fedserve

name = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
model = make_model()
inputs, targets = load_data(name)

# Once the site is enrolled: fedserve.Client(credentials=f"{name}.json")
with fedserve.Client("127.0.0.1:7040", client_id=name) as client:
    for round_ in client.rounds(model):
        train(model, inputs, targets, round_.config)
        round_.submit(num_examples=len(targets))

accuracy = (model(inputs).argmax(dim=1) == targets).float().mean()
print(f"{name}: the final model gets {accuracy:.0%} of this site's data right")
