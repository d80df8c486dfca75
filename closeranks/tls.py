"""Whom to trust over TLS."""

from __future__ import annotations

import os
import ssl
from urllib.parse import parse_qsl, urlencode, urlsplit

CA_VARIABLE = "CLOSERANKS_CA_FILE"
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a host name and for an IP address that the certificate lacks
_OUT_OF_DATE = (9, 10)


def client_context() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=os.environ.get(CA_VARIABLE))


def verified(redis_url: str) -> str:
    """The URL with its demands on the certificate spelt out. Without them Celery accepts any certificate."""
    parts = urlsplit(redis_url)
    if parts.scheme != "rediss":
        return redis_url
    demands = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}
    if ca_file := os.environ.get(CA_VARIABLE):
        demands["ssl_ca_certs"] = ca_file
    return parts._replace(query=urlencode(demands | dict(parse_qsl(parts.query)))).geturl()


def distrust(error: ssl.SSLCertVerificationError, rename: str = "Use a name that the certificate has") -> str:
    """What is wrong with a certificate, and what to do about it."""
    if error.verify_code in _WRONG_NAME:
        advice = rename
    elif error.verify_code in _OUT_OF_DATE:
        advice = "Renew it, or set this machine's clock"
    else:
        advice = f"Give its CA's certificate with --tls-ca or in {CA_VARIABLE}"
    return f"{error.verify_message.rstrip('.')}. {advice}."
