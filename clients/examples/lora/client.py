"""python client.py SITE [ADDRESS]: two sites teach a model praise from blame, on toy sentences."""

import sys

import torch
from adapters import Classifier

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

SUBJECTS = [["film", "book", "song"], ["meal", "hotel", "flight"], ["lecture", "phone"]]
VERDICTS = [["awful", "dull", "a waste", "terrible"], ["superb", "lovely", "a joy", "great"]]


def reviews(subjects: list[str]) -> tuple[list[str], torch.Tensor]:
    texts = [f"The {s} was {word}." for words in VERDICTS for s in subjects for word in words]
    return texts, torch.arange(2).repeat_interleave(len(texts) // 2)


model = Classifier()
texts, labels = reviews(SUBJECTS[site])

with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(model.adapters()):
        optimizer = torch.optim.Adam(model.adapters().values(), lr=3e-3)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(texts), labels).backward()
            optimizer.step()
        round_.submit(num_examples=len(texts))

texts, labels = reviews(SUBJECTS[2])
print(f"accuracy {(model(texts).argmax(1) == labels).float().mean():.3f}")
