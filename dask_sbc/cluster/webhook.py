"""Posting JSON to a URL that may hold a secret. No message, log record or traceback shows any part of it."""

import json
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, SSLError

from dask_sbc import __version__
from dask_sbc.config import setting
from dask_sbc.errors import SbcError

_RETRIES = urllib3.Retry(
    total=2,
    backoff_factor=0.5,
    allowed_methods=["POST"],
    status_forcelist=[408, 429, 500, 502, 503, 504],
    raise_on_status=False,
    respect_retry_after_header=False,  # it may ask for hours, and the next run tries again anyway
)
_CAUSES = {  # the first is a kind of the last
    NewConnectionError: "cannot be reached",
    SSLError: "has no TLS certificate that is trusted here",
    urllib3.exceptions.TimeoutError: "did not answer in time",
}
_LOGGERS = "urllib3.connection", "urllib3.connectionpool", "urllib3.poolmanager", "urllib3.util.retry"


class Refused(SbcError):
    """The receiver answered, and did not take the message."""


class Webhook:
    """A receiver at an http or https URL. A login in the URL is sent as basic authentication."""

    def __init__(self, url: str) -> None:
        parts = urllib3.util.Url()
        if isinstance(url, str) and url.isprintable() and " " not in url:
            with suppress(LocationParseError):
                parts = urllib3.util.parse_url(url)
        if parts.scheme not in ("http", "https") or not parts.host:
            raise SbcError("--notify must be a URL that begins with http:// or https://, with a valid host and port")
        self._url = parts._replace(auth=None).url
        self._headers = {"Content-Type": "application/json"} | urllib3.make_headers(
            user_agent=f"dask-sbc/{__version__}",
            basic_auth=parts.auth and unquote(parts.auth + ":" * (":" not in parts.auth), "latin-1"),
        )

    def post(self, key: str, message: Mapping[str, object]) -> None:
        """Raise unless the receiver answers with a status of 2xx. By `key` it can tell a message that comes twice."""
        with _unlogged(), urllib3.PoolManager(retries=_RETRIES, timeout=setting("notify-timeout")) as pool:
            try:
                response = pool.request(
                    "POST",
                    self._url,
                    body=json.dumps(message).encode(),
                    headers=self._headers | {"Idempotency-Key": key},
                    redirect=False,
                    preload_content=False,
                )
            except HTTPError as error:
                reason = getattr(error, "reason", error)
                cause = next((text for kind, text in _CAUSES.items() if isinstance(reason, kind)), "broke off")
                raise SbcError(f"the receiver {cause}") from None
            response.close()
        if not 200 <= response.status < 300:
            raise Refused(f"the receiver answered with the status {response.status}")


@contextmanager
def _unlogged() -> Iterator[None]:
    """Drop what urllib3 logs in this thread, since it names the URL."""
    thread = threading.get_ident()

    def is_foreign(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(is_foreign)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(is_foreign)
