"""Keeps a site's model equal to the run's at the start of every round."""

import logging
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedserve.client.session import Session
from fedserve.errors import UpdateRefused
from fedserve.names import some_of
from fedserve.tensors.arrays import as_numpy, is_jax
from fedserve.tensors.binding import Binding
from fedserve.tensors.frameworks import is_tree
from fedserve.tensors.layout import unpack
from fedserve.tensors.state import Arrays
from fedserve.wire.chunks import as_bytes

log = logging.getLogger("fedserve")


class SiteModel(Binding):
    def __init__(self, model: Any, session: Session) -> None:
        super().__init__(model, session.layout, session.description.declared_order)
        self.session = session
        self._frozen_digests: dict[str, int] | None = None
        self._frozen: Arrays | None = None
        """Kept only once the site has shown that it changes them."""

    def check_fit(self) -> None:
        self.layout.match(self.tensors(), self.layout.exchanged)

    def fetch(self, model_hash: str) -> NDArray[np.uint8]:
        """Loads that model, and returns its payload, which an update is measured from."""
        frozen = self._frozen_to_load()
        payload = self.session.download(model_hash, self.layout.exchanged)
        self.load({**frozen, **unpack(self.layout.exchanged, payload)})
        if frozen and self._frozen is None:
            self._frozen_digests = self._digests()
        return payload

    def _frozen_to_load(self) -> Arrays:
        if self._frozen is not None:
            return self._frozen
        if not (digests := self._digests(hashed=self._frozen_digests is not None)):
            return {}
        if digests == self._frozen_digests:
            return {}
        payload = self.session.download(self.session.description.frozen_hash, self.layout.frozen)
        frozen = unpack(self.layout.frozen, payload)
        if earlier := self._frozen_digests:
            self._frozen = frozen
            log.warning(
                "this site changes %s, which the run holds frozen, so each round undoes that. "
                "To federate such a tensor, the server must train it or list it under `buffers`",
                some_of([repr(name) for name in digests if digests[name] != earlier.get(name)], 3),
            )
        return frozen

    def _digests(self, hashed: bool = True) -> dict[str, int]:
        """Of the frozen tensors that this model has."""
        tensors = self.tensors() if self.layout.frozen else {}
        held = [name for spec in self.layout.frozen for name in spec.names if name in tensors]
        return {
            name: xxhash.xxh3_64_intdigest(as_bytes(as_numpy(tensors[name]))) if hashed else 0
            for name in held
        }

    def note_unchanged(self) -> None:
        """Training that returns new arrays, as JAX's does, leaves the loaded ones as they were."""
        if not is_tree(self.model):
            log.warning("the model is just as it was loaded; does the site train another object?")
            return
        cure = "weights[:] = trained" if isinstance(self.model, list) else "params.update(trained)"
        problem = f"the model is just as it was loaded; put new arrays into it, as in `{cure}`"
        if isinstance(self.model, list) or any(map(is_jax, self.tensors().values())):
            raise UpdateRefused(problem)
        log.warning("%s", problem)
