"""A private authority, and the server certificate that it signs.

Sites trust the authority, so the certificate can be renewed or renamed without their knowing.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedserve.access.files import access_folder, changing, write_private
from fedserve.errors import ConfigError, StateError

AUTHORITY_LIFE = timedelta(days=20 * 365)
CERTIFICATE_LIFE = timedelta(days=365)
RENEW_WITHIN = timedelta(days=30)
_CLOCK_SKEW = timedelta(days=1)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DNS_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class ServerCertificate:
    key: bytes
    chain: bytes
    authority: str
    hosts: list[str]
    """The first is the name that sites dial."""
    expires: datetime

    @property
    def remaining(self) -> timedelta:
        return self.expires - datetime.now(UTC)


def certificate_path(state_dir: Path) -> Path:
    """Key and certificate share one file, so that a renewal replaces both at once."""
    return access_folder(state_dir) / "server.pem"


def load_certificate(state_dir: Path) -> ServerCertificate | None:
    """None if the server has never been certified."""
    path, authority = certificate_path(state_dir), access_folder(state_dir) / "ca.pem"
    if not (path.exists() or authority.exists()):
        return None
    try:
        pem = path.read_bytes()
        certificate, key = x509.load_pem_x509_certificate(pem), _load_key(pem)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return ServerCertificate(
            _key_pem(key),
            certificate.public_bytes(_PEM),
            authority.read_text("ascii"),
            [str(name.value) for name in names],
            certificate.not_valid_after_utc,
        )
    except (OSError, ValueError, x509.ExtensionNotFound) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise StateError(
            f"cannot use the certificate in {path.parent} ({cause}); "
            "`fedserve certify HOST` makes a new one"
        ) from None


def certify(
    state_dir: Path, hosts: Sequence[str], life: timedelta = CERTIFICATE_LIFE
) -> ServerCertificate:
    """Issues a certificate for `hosts` and loopback, first making the authority if it is absent."""
    names = list(dict.fromkeys(map(_alternative_name, [*hosts, *_LOOPBACK])))
    with changing(state_dir):
        authority, authority_key = _authority(access_folder(state_dir))
        key = ec.generate_private_key(ec.SECP256R1())
        signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        certificate = (
            _draft(_name("fedserve server"), authority.subject, key, life, is_authority=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(signed_by, critical=False)
            .sign(authority_key, hashes.SHA256())
        )
        write_private(certificate_path(state_dir), _key_pem(key) + certificate.public_bytes(_PEM))
    issued = load_certificate(state_dir)
    assert issued
    return issued


def _authority(folder: Path) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    certificate_file, key_file = folder / "ca.pem", folder / "ca.key"
    if not certificate_file.exists():
        # A key without its certificate is kept: the same key and name are the same authority.
        if not key_file.exists():
            write_private(key_file, _key_pem(ec.generate_private_key(ec.SECP256R1())))
        key = _load_key(key_file.read_bytes())
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest.hex()
        name = _name(f"fedserve authority {identifier[:12]}")
        draft = _draft(name, name, key, AUTHORITY_LIFE, is_authority=True)
        write_private(certificate_file, draft.sign(key, hashes.SHA256()).public_bytes(_PEM))
    try:
        return (
            x509.load_pem_x509_certificate(certificate_file.read_bytes()),
            _load_key(key_file.read_bytes()),
        )
    except (OSError, ValueError):
        raise StateError(
            f"the authority's ca.key or ca.pem in {folder} is missing or damaged; put it back"
        ) from None


def _draft(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    life: timedelta,
    is_authority: bool,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        if _DNS_NAME.fullmatch(host.lower()):
            return x509.DNSName(host.lower())
    else:
        if not address.is_unspecified:
            return x509.IPAddress(address)
    raise ConfigError(
        f"{host[:80]!r} is not a name that sites can dial; "
        "give the server's DNS name or IP address, without a port"
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
