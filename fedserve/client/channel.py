"""Opens a channel to a server, and explains the failures that waiting will not cure."""

import socket
import ssl
import time
from contextlib import suppress

import grpc

from fedserve.errors import ConfigError
from fedserve.wire.addresses import is_loopback, split_address
from fedserve.wire.credentials import TOKEN_KEY, TOKEN_PREFIX, Credentials
from fedserve.wire.options import CLIENT_OPTIONS

_PROBE_SECONDS = 2
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_ASK_FOR_FILE = "ask the operator for a current credentials file (`fedserve enrol`)"
_WRONG_NAME = (
    "the server's certificate does not name {host}; dial a name that it has, "
    "or ask the operator to add this one with `fedserve certify`"
)
# gRPC gives all of these the status UNAVAILABLE, and tells them apart only in words.
_TLS_FAULTS = {
    "certificate has expired": "the server's certificate has expired; check this machine's clock, "
    "or ask the operator to renew it with `fedserve certify`",
    "not yet valid": "the server's certificate is not valid yet; check this machine's clock",
    "hostname verification": _WRONG_NAME,
    "is not in peer certificate": _WRONG_NAME,
    "certificate_verify_failed": "the server's certificate is not a valid one from the CA in "
    f"these credentials; check the address, or {_ASK_FOR_FILE}",
    "wrong_version_number": "the server speaks plaintext, but these credentials need TLS; "
    "check the port, or ask the operator to restart the server after `fedserve certify`",
}


class Channel:
    """`server_name` is what the certificate must say, if not the address's host."""

    def __init__(
        self, address: str, credentials: Credentials | None = None, server_name: str = ""
    ) -> None:
        self.address = address
        self._host, self._port = split_address(address)
        self._ca = credentials.ca if credentials else ""
        self.metadata = ((TOKEN_KEY, TOKEN_PREFIX + credentials.token),) if credentials else ()
        local = is_loopback(self._host)
        options: list[tuple[str, object]] = [*CLIENT_OPTIONS]
        options.append(("grpc.enable_http_proxy", int(not (local or server_name))))
        if self._ca:
            _trusting(self._ca)  # gRPC would retry for ever with one that it cannot read
            if server_name:
                options.append(("grpc.ssl_target_name_override", server_name))
            trust = grpc.ssl_channel_credentials(self._ca.encode())
            self.grpc = grpc.secure_channel(address, trust, options)
        elif credentials and not local:
            raise ConfigError(
                f"these credentials have no CA, so their token would travel to {self._host} in "
                f"plaintext; {_ASK_FOR_FILE} made after `fedserve certify`"
            )
        else:
            self.grpc = grpc.insecure_channel(address, options)

    def pause(self, seconds: float, cause: str) -> None:
        """Older releases of gRPC make progress on a new connection only while a call waits."""
        until = time.monotonic() + seconds
        if "failed to connect" in cause:
            with suppress(grpc.RpcError):
                self.grpc.unary_unary(_HEALTH_CHECK)(b"", seconds, wait_for_ready=True)
        time.sleep(max(0, until - time.monotonic()))

    def lasting_fault(self, error: grpc.RpcError) -> str | None:
        """What is wrong and how to put it right, if it is a matter of TLS or of a proxy's limit."""
        details = (error.details() or "").lower()
        if "status: 413" in details:
            return (
                "a proxy on the way refuses so large an upload (HTTP 413); "
                "in nginx, set `client_max_body_size 0`"
            )
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            return None
        if self._ca:
            if "certificate_verify_failed" in details:  # older releases of gRPC do not say why
                details += self._certificate_fault() or ""
            fault = next((fix for sign, fix in _TLS_FAULTS.items() if sign in details), None)
            return fault and fault.format(host=self._host)
        # A TLS server just hangs up on plaintext, which looks like any other outage.
        hung_up = "failed to connect" in details and "refused" not in details
        if hung_up and self._certificate_fault():
            return f"the server needs TLS; {_ASK_FOR_FILE} and pass it as credentials="
        return None

    def _certificate_fault(self) -> str | None:
        """Tries a handshake, to hear what is wrong with the certificate, if the peer shows one."""
        target = self._host.strip("[]"), self._port
        try:
            with socket.create_connection(target, _PROBE_SECONDS) as probe:
                _trusting(self._ca).wrap_socket(probe).close()
        except ssl.SSLCertVerificationError as error:
            return error.verify_message
        except OSError:
            pass
        return None


def _trusting(ca: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    try:
        if ca:
            context.load_verify_locations(cadata=ca)
    except (ssl.SSLError, ValueError, TypeError):
        raise ConfigError(f"the CA in these credentials is damaged; {_ASK_FOR_FILE}") from None
    return context
