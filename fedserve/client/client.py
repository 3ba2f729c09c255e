"""Federates an existing training loop."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from numbers import Integral
from os import PathLike
from typing import Any, Self

from fedserve.client.connection import Connection
from fedserve.client.reporting import Evaluate
from fedserve.client.round import Round
from fedserve.client.session import Session
from fedserve.client.site_model import SiteModel
from fedserve.errors import ConfigError, ConnectionFailed, FedserveError, NotOnOffer, UpdateRefused
from fedserve.names import check_name, stated_reason
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.credentials import Credentials

log = logging.getLogger("fedserve")

_LEAVE_SECONDS = 5


class Client:
    """A site in a run.

    An enrolled site needs only its `credentials` file, whose address `address` overrides. Without
    one, give the `address` of a server on this machine and a `client_id`. `run` is needed only if
    several are open to the site. The client waits for an absent server for `patience_seconds`, or
    by default for ever, unless the server has said that it may exit.
    """

    def __init__(
        self,
        address: str | Connection | None = None,
        client_id: str | int | None = None,
        *,
        credentials: str | PathLike[str] | None = None,
        run: str = "",
        patience_seconds: float | None = None,
    ) -> None:
        enrolled = None if credentials is None else Credentials.load(credentials)
        if enrolled:
            address = address or enrolled.address
            client_id = enrolled.name if client_id in (None, "") else client_id
        if address is None or client_id is None:
            raise ConfigError('a Client needs credentials="FILE", or an address and a client_id')
        name: Any = str(client_id) if isinstance(client_id, Integral) else client_id
        self._caller = pb.Caller(run=run, client_id=check_name("client id", name))
        self._owns_connection = not isinstance(address, Connection)
        self._connection = (
            address if isinstance(address, Connection) else Connection(address, enrolled)
        )
        self._patience = patience_seconds
        self._session: Session | None = None
        self._last_session: Session | None = None
        self._round: Round | None = None
        self._site: SiteModel | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, UpdateRefused):
            self._close(pb.LeaveRequest(reason=stated_reason(error.reason)))
        elif isinstance(error, Exception):  # whose text could hold the site's data
            request = pb.LeaveRequest(reason=f"it raised {type(error).__name__}", failed=True)
            self._close(request, wait=not isinstance(error, ConnectionFailed))
        else:
            self._close(pb.LeaveRequest(), wait=not isinstance(error, KeyboardInterrupt))

    def close(self, reason: str | BaseException = "") -> None:
        """Tells the server, if it can be reached, not to wait for this client."""
        self._close(pb.LeaveRequest(reason=stated_reason(reason)))

    def _close(self, request: pb.LeaveRequest, wait: bool = True) -> None:
        self._leave(request, wait)
        if self._owns_connection:
            self._connection.close()

    def _leave(self, request: pb.LeaveRequest, wait: bool) -> None:
        """If a round may be waiting for this client, it rides out a server's restart."""
        session, last, self._session = self._session, self._round, None
        kept, self._site = last.accepted if last else None, None
        self._forget_round()
        if session:
            self._last_session = session
            with suppress(FedserveError):
                session.leave(request, kept, _LEAVE_SECONDS if wait and last else 0)

    def _forget_round(self) -> None:
        if self._round:
            self._round.end()
        self._round = None

    @property
    def session(self) -> Session:
        """The run's layout and the protocol's calls. The first use waits for the server."""
        self._session = self._session or Session(self._connection, self._caller, self._patience)
        return self._session

    @property
    def privacy(self) -> pb.Privacy | None:
        """This site's `epsilon` and the run's terms, as last heard. None if it is not private."""
        return (self._session or self._last_session or self.session).privacy

    def rounds(self, model: Any, evaluate: Evaluate | None = None) -> Iterator[Round]:
        """Loads each round's weights into `model`, and at the end the final ones.

        `evaluate` gets the model each time, and returns a dict of numbers for the server.
        """
        while round_ := self.receive(model, evaluate):
            yield round_

    def receive(self, model: Any, evaluate: Evaluate | None = None) -> Round | None:
        """Waits until this client is selected, and loads `model`. None once the run is over."""
        site, refused = self._join(model), None
        session = site.session
        while True:
            news = session.poll(evaluates=evaluate is not None)
            if news.HasField("finished"):
                with suppress(NotOnOffer):  # the operator has resumed the run meanwhile
                    self._finish(site, news.finished.model_hash, evaluate)
                    return None
            if not news.HasField("assignment"):
                continue
            if (last := self._round) and last.assignment == news.assignment:
                last.answer() if last.answer else last.decline("the client did not submit")
                continue
            self._forget_round()
            try:
                site.fetch(news.assignment.model_hash)
                correction = session.correction() if news.has_correction else None
            except NotOnOffer as error:
                if refused == news.assignment:  # once may be a restart, which reopens the round
                    session.decline(news.assignment.round, stated_reason(str(error)))
                refused = news.assignment
                continue
            _evaluate(site, news.assignment.model_hash, evaluate)
            self._round = Round(site, news.assignment, correction)
            return self._round

    def _join(self, model: Any) -> SiteModel:
        try:
            if self._site and self._site.model is model and self._site.session is self.session:
                self._site.check_fit()
            else:
                self._site = SiteModel(model, self.session)
        except UpdateRefused as refusal:
            client = self.session.caller.client_id
            raise UpdateRefused(f"{client} cannot take part: {refusal}") from None
        return self._site

    def _finish(self, site: SiteModel, model_hash: str, evaluate: Evaluate | None) -> None:
        self._forget_round()
        try:
            site.fetch(model_hash)
        except ConnectionFailed as error:
            raise ConnectionFailed(
                f"the run is over, but its final model could not be fetched: {error}"
            ) from None
        try:
            _evaluate(site, model_hash, evaluate)
        except ConnectionFailed as error:  # the site has its model all the same
            log.warning("the evaluation of the final model could not be sent: %s", error)
        self._leave(pb.LeaveRequest(), wait=False)


def _evaluate(site: SiteModel, model_hash: str, evaluate: Evaluate | None) -> None:
    if evaluate:
        metrics, examples = site.session.reporter.evaluated(evaluate, site.model)
        if metrics:
            site.session.report(model_hash, metrics, examples)
