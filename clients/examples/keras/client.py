"""python client.py SITE [ADDRESS]"""

import sys

from rings import keras, make_model, points

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

model = make_model()
model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
inputs, targets = points(site)

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(model):
        model.fit(inputs, targets, batch_size=50, epochs=2, verbose=0)
        round_.submit(num_examples=len(targets))

inputs, targets = points(101)
print(f"accuracy {(model.predict(inputs, verbose=0).argmax(1) == targets).mean():.3f}")
