"""python client.py SITE [ADDRESS]: scikit-learn, with no PyTorch."""

import sys

from digits import accuracy, make_model, part
from sklearn.linear_model import SGDClassifier

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

model, (images, labels) = make_model(), part(site)
classifier = SGDClassifier("log_loss", learning_rate="constant", eta0=0.05, max_iter=3, tol=None)

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(model):
        classifier.fit(images, labels, coef_init=model["coef"], intercept_init=model["intercept"])
        model.update(coef=classifier.coef_, intercept=classifier.intercept_)
        round_.submit(num_examples=len(labels))

print(f"accuracy {accuracy(model, *part(4)):.3f}")
