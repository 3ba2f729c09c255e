"""python client.py SITE [ADDRESS]"""

import sys

from reviews import make_model, reviews, train

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

model = make_model()
tokens, labels = reviews(site)

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(model):
        train(model, tokens, labels, round_.config)
        round_.submit(num_examples=len(labels))

tokens, labels = reviews(101)
print(f"accuracy {(model.eval()(**tokens).logits.argmax(1) == labels).float().mean():.3f}")
