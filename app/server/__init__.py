"""Running the server in processes that tensorserve owns."""

import errno
import logging
import socket
import ssl
from importlib.metadata import version

from tensorserve.kernels.errors import InvalidValueError
from tensorserve.logs import configure_logging
from tensorserve.server.supervisor import supervise
from tensorserve.server.worker import work
from tensorserve.settings import Settings

logger = logging.getLogger("tensorserve")


def serve(settings: Settings) -> None:
    configure_logging(settings, None if settings.workers > 1 else 1)
    logger.info("Starting tensorserve %s", version("tensorserve"))
    _check_certificate(settings)
    listeners = _bind(settings.host, settings.port)
    scheme = "https" if settings.tls_cert_file else "http"
    for host, port, *_ in (each.getsockname() for each in listeners):
        logger.info("Listening on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
    if settings.grpc_port:
        # Workers share this port by an option that would let them share it with a stranger too.
        for probe in _bind(settings.host, settings.grpc_port):
            probe.close()
        logger.info("Listening for gRPC on port %d", settings.grpc_port)
    (supervise if settings.workers > 1 else work)(settings, listeners)


def _check_certificate(settings: Settings) -> None:
    if settings.tls_cert_file:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
        except ssl.SSLError as error:
            raise InvalidValueError(
                "TENSORSERVE_TLS_CERT_FILE and TENSORSERVE_TLS_KEY_FILE must be a certificate and "
                f"its unencrypted key, in PEM: {error}"
            ) from None


def _bind(host: str, port: int) -> list[socket.socket]:
    """A name such as localhost may have several addresses, not all of which are usable."""
    listeners, failure = [], None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, _, _, _, address in dict.fromkeys(found):
            try:
                listeners.append(socket.create_server(address, family=family, backlog=2048))
            except OSError as error:
                failure = error
    except OSError as error:
        failure = error
    if failure and (not listeners or failure.errno == errno.EADDRINUSE):
        raise OSError(f"cannot listen on {host}, port {port}: {failure.strerror}")
    return listeners
