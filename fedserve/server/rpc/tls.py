"""Serves the state directory's certificate, and renews it without a restart."""

import logging
import threading
from pathlib import Path

import grpc

from fedserve.access.certificates import (
    RENEW_WITHIN,
    ServerCertificate,
    certificate_path,
    certify,
    load_certificate,
)
from fedserve.errors import FedserveError, StateError
from fedserve.files import fingerprint

log = logging.getLogger("fedserve")


class Tls:
    def __init__(self, state_dir: Path, certificate: ServerCertificate) -> None:
        self._state_dir, self.certificate = state_dir, certificate
        self._read_at: object = None
        self._served: ServerCertificate | None = None
        self._reading = threading.Lock()
        self.renew_if_due()
        if self.certificate.remaining.total_seconds() <= 0:
            raise StateError("the server's certificate has expired; run `fedserve certify`")

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._configuration(), self._if_changed)

    def _configuration(self) -> grpc.ServerCertificateConfiguration:
        pair = self.certificate.key, self.certificate.chain
        return grpc.ssl_server_certificate_configuration([pair])

    def _if_changed(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake, on one of its own threads."""
        self.reload()
        if self.certificate is self._served:
            return None
        self._served = self.certificate
        return self._configuration()

    def reload(self) -> None:
        with self._reading:
            if (current := fingerprint(certificate_path(self._state_dir))) == self._read_at:
                return
            self._read_at = current
            try:
                self.certificate = load_certificate(self._state_dir) or self.certificate
            except StateError as error:
                log.error("%s; the earlier one stays in use", error)

    def renew_if_due(self) -> None:
        self.reload()
        if self.certificate.remaining < RENEW_WITHIN:
            try:
                self.certificate = certify(self._state_dir, self.certificate.hosts)
                log.info("renewed the certificate until %s", self.certificate.expires.date())
            except (FedserveError, OSError) as error:
                expires = self.certificate.expires.date()
                log.error("cannot renew the certificate, which ends on %s: %s", expires, error)
