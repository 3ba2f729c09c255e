"""python client.py SITE [ADDRESS]: two sites fine-tune a model on toy sentences."""

import sys

from adapters import make_model, reviews, train

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

model = make_model()
tokens, labels = reviews(*[("film", "book", "song"), ("meal", "hotel", "flight")][site])
# `model` itself would do too, but this site has the encoder already, and need not download it.
adapters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(adapters):
        train(model, tokens, labels, round_.config)
        round_.submit(num_examples=len(labels))

tokens, labels = reviews("lecture", "phone")
print(f"accuracy {(model.eval()(**tokens).logits.argmax(1) == labels).float().mean():.3f}")
