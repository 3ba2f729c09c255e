"""A client process. It takes on whichever client identity has work, over real gRPC."""

import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import grpc
import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.client.client import Client
from fedserve.client.connection import Connection
from fedserve.client.round import Round
from fedserve.errors import UpdateRefused
from fedserve.seeding import claim_process, seeded
from fedserve.tensors.named import load_into
from fedserve.validation.metric import plain_outputs
from fedserve.wire.chunks import frame
from fedserve_lab.messages import Predictions, Trained, Work
from fedserve_lab.pool import serve


class Host:
    def __init__(self) -> None:
        torch.set_num_threads(1)  # results then depend on neither the cores nor the workers
        torch.set_flush_denormal(True)
        claim_process()
        self._held: dict[str, tuple[Round, NDArray[np.float32]]] = {}

    def start(
        self, address: str, import_path: list[str], recipe: bytes, tests: list[NDArray[Any]]
    ) -> None:
        sys.path += [folder for folder in import_path if folder not in sys.path]
        self._connection = Connection(address)
        self._model, self._train = cloudpickle.loads(recipe)
        self._tests = tests

    def work(self, work: Work) -> Trained:
        """Fetches the round's model and trains it; then submits, or holds the update."""
        round_ = self._receive(work.client_id)
        started = time.perf_counter()
        if work.shard is not None:
            inputs, targets = map(torch.as_tensor, work.shard)
            self._model.zero_grad()
            with seeded(work.seed), ExitStack() as attacks:
                for attack in work.attacks:
                    attacks.enter_context(attack.while_training(self._model))
                self._train(self._model.train(), inputs, targets, {**round_.config, **work.config})
        seconds = time.perf_counter() - started
        update = round_.update()
        self._held[work.client_id] = round_, update
        if work.submit_as is not None:
            self.submit(work.client_id, work.submit_as, None)
        return Trained(update if work.report_update else None, seconds)

    def submit(self, client_id: str, examples: int, forged: NDArray[np.float32] | None) -> None:
        round_, trained = self._held.pop(client_id)
        with suppress(UpdateRefused):  # the server's record has the reason
            round_.submit(num_examples=examples, update=trained if forged is None else forged)

    def decline(self, client_id: str) -> None:
        self._receive(client_id).decline("the oracle leaves attackers out")

    def cut_upload(self, client_id: str) -> None:
        """Ends the stream halfway. Awaiting the server's verdict keeps the run repeatable."""
        header, (floats, _) = self._receive(client_id).encode(num_examples=1)
        try:
            self._connection.upload(header, frame([floats[: len(floats) // 2]]))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.DATA_LOSS:
                raise

    def predict(
        self, weights: dict[str, NDArray[Any]], triggered: list[NDArray[Any]]
    ) -> Predictions:
        started = time.perf_counter()
        load_into(self._model.eval(), weights)
        plain, marked = (list(map(self._outputs, batches)) for batches in (self._tests, triggered))
        return Predictions(plain, marked, time.perf_counter() - started)

    def _receive(self, client_id: str) -> Round:
        # A Client keeps its last update, so one for each identity would outgrow memory.
        round_ = Client(self._connection, client_id=client_id).receive(self._model)
        assert round_, "a simulation's run has no last round"
        return round_

    @torch.no_grad()
    def _outputs(self, batch: NDArray[Any]) -> NDArray[Any]:
        outputs = plain_outputs(self._model(torch.tensor(batch)))
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32)).numpy()


if __name__ == "__main__":
    serve(Host)
