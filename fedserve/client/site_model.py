"""Keeps a site's model equal to the run's at the start of every round."""

import logging
from typing import Any

import xxhash

from fedserve.client.held import HeldModel
from fedserve.client.session import Session
from fedserve.errors import UpdateRefused
from fedserve.names import some_of
from fedserve.tensors.arrays import as_numpy, is_jax
from fedserve.tensors.binding import Binding
from fedserve.tensors.frameworks import is_tree
from fedserve.tensors.state import Arrays
from fedserve.wire.chunks import as_bytes

log = logging.getLogger("fedserve")


class SiteModel(Binding):
    def __init__(self, model: Any, session: Session) -> None:
        super().__init__(model, session.layout, session.description.declared_order)
        self.session, self.held = session, HeldModel(session)
        self._frozen_digests: dict[str, int] | None = None
        self._frozen: Arrays | None = None
        """Kept only once the site has shown that it changes them."""

    def check_fit(self) -> None:
        self.layout.match(self.tensors(), self.layout.exchanged)

    def fetch(self, model_hash: str) -> None:
        frozen = self._frozen_to_load()
        self.held.fetch(model_hash)
        self.load({**frozen, **self.held.tensors})
        if frozen and self._frozen is None:
            self._frozen_digests = self._digests()

    def _frozen_to_load(self) -> Arrays:
        if self._frozen is not None:
            return self._frozen
        if not (digests := self._digests(hashed=self._frozen_digests is not None)):
            return {}
        if digests == self._frozen_digests:
            return {}
        frozen = self.session.frozen()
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
