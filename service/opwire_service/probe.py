"""The image's health check: `python -m opwire_service.probe` exits with 0 if the server is ready.

It cannot see the server's flags, so it tries plain HTTP and then TLS.
"""

import os
import ssl
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

_HOST = "127.0.0.1"


def is_ready(port: int) -> bool:
    # The certificate names the outside address, and nothing secret is sent.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    for connection in (HTTPConnection(_HOST, port), HTTPSConnection(_HOST, port, context=tls)):
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("GET", "/health/ready")
            return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    sys.exit(not is_ready(int(os.environ["OPWIRE_PORT"])))
