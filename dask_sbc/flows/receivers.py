"""The receivers of `--notify`: a webhook that takes JSON, and the services for people that Apprise knows.

An address may hold a secret, so no message, log record, traceback or store shows any part of it.
"""

import hashlib
import json
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, NewConnectionError, ReadTimeoutError, SSLError

from dask_sbc import __version__
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.process_state import ignoring_warnings

_OWN_ADDRESSES = "hooks.slack.com", "discord.com", "discordapp.com", "ntfy.sh"
"""The hosts that refuse our JSON, or would show it raw. Apprise reads their addresses as they are."""
_BUSY = 408, 429, 502, 503, 504
_MOST_DOUBLINGS = 3
_LOGGERS = "apprise", *(f"urllib3.{name}" for name in ("connection", "connectionpool", "poolmanager", "util.retry"))


class Refused(SbcError):
    """The receiver does not take this message, and may take others."""


class Unanswered(SbcError):
    """The receiver got the message, and did not answer in time. It may have acted on it."""


class Busy(SbcError):
    """The receiver is temporarily unavailable. `seconds` is its Retry-After, if it gave one."""

    seconds: float | None = None


class Receiver:
    """A destination of messages. `key` is a hash of its address, by which stores refer to it.

    For rate limiting, nothing is sent before `resting_until`, and `sent` has the times of each output's last messages.
    """

    is_for_people = False

    def __init__(self, url: str, name: str) -> None:
        # Slow, so that a password in the address cannot be guessed from a store.
        self.key = hashlib.scrypt(url.encode(), salt=b"dask-sbc", n=2**14, r=8, p=1, dklen=6).hex()
        self.name, self.resting_until, self.lock = name, time.monotonic(), threading.Lock()
        self.sent = defaultdict[str, deque[float]](deque)

    def send(self, message: Mapping[str, Any], picture: bytes | None = None, failures: int = 0) -> None:
        """Send a message with an "id" and a "text", or raise `SbcError`. `failures` counts its earlier attempts."""
        raise NotImplementedError


class Webhook(Receiver):
    """A receiver of JSON at an http or https URL. A login in the URL is sent as basic authentication."""

    def __init__(self, parts: urllib3.util.Url, name: str) -> None:
        super().__init__(parts.url, name)
        self._url = parts._replace(auth=None).url
        self._headers = {"Content-Type": "application/json"} | urllib3.make_headers(
            user_agent=f"dask-sbc/{__version__}",
            basic_auth=parts.auth and unquote(parts.auth + ":" * (":" not in parts.auth), "latin-1"),
        )

    def send(self, message: Mapping[str, Any], picture: bytes | None = None, failures: int = 0) -> None:
        # A receiver that always answers late gets a longer timeout at each attempt.
        seconds = setting("notify-timeout")
        timeout = urllib3.Timeout(connect=seconds, read=seconds * 2 ** min(failures, _MOST_DOUBLINGS))
        with _without_logs(), urllib3.PoolManager(retries=False, timeout=timeout) as pool:
            try:
                headers, body = self._headers | {"Idempotency-Key": message["id"]}, json.dumps(message).encode()
                response = pool.request("POST", self._url, body=body, headers=headers, preload_content=False)
            except ReadTimeoutError:
                raise Unanswered(f"{self.name} did not answer in time") from None
            except SSLError:
                raise SbcError(f"{self.name} has no TLS certificate that is trusted here") from None
            except (NewConnectionError, urllib3.exceptions.TimeoutError):
                raise SbcError(f"{self.name} cannot be reached") from None
            except HTTPError:
                raise Busy(f"{self.name} broke off") from None
            response.close()
        cause = f"{self.name} answered with the status {response.status}"
        if response.status in _BUSY:
            busy = Busy(cause)
            with suppress(InvalidHeader):
                busy.seconds = urllib3.Retry().get_retry_after(response)
            raise busy
        if not 200 <= response.status < 300:
            raise Refused(cause)


class Service(Receiver):
    """A chat, a phone, a mailbox or a broker, reached through Apprise."""

    is_for_people = True

    def __init__(self, url: str, name: str) -> None:
        import apprise

        asset = apprise.AppriseAsset(app_id="dask-sbc", async_mode=False, image_url_mask="", image_url_logo="")
        self._apprise = apprise.Apprise(asset=asset)
        with _without_logs(), ignoring_warnings(category=DeprecationWarning):  # it imports all its plugins
            if not self._apprise.add(url):
                raise SbcError(f"--notify: {name} is neither an http:// or https:// URL, nor an address of Apprise's")
        super().__init__(url, f"{name} ({self._apprise[0].service_name})")

    def send(self, message: Mapping[str, Any], picture: bytes | None = None, failures: int = 0) -> None:
        from apprise.attachment.memory import AttachMemory

        def notify(picture: bytes | None) -> bool:
            attach = picture and AttachMemory(picture, f"{message['id']}.jpg", "image/jpeg")
            return bool(self._apprise.notify(message["text"], message["title"], body_format="text", attach=attach))

        with _without_logs():  # a server that never takes pictures still gets the words
            if not (notify(picture) or (picture and failures > 1 and notify(None))):
                raise Refused(f"{self.name} did not take the message")


def receivers_of(addresses: str | Iterable[str] | None) -> list[Receiver]:
    """Check the addresses of `--notify`. Errors and logs name a receiver by its place among them."""
    urls = list(dict.fromkeys([addresses] if isinstance(addresses, str) else addresses or ()))
    receivers: list[Receiver] = []
    for number, url in enumerate(urls, 1):
        name, parts = f"receiver {number}" if len(urls) > 1 else "the receiver", urllib3.util.Url()
        if not (isinstance(url, str) and url.isprintable()):
            raise SbcError(f"--notify: the address of {name} must be a line of text")
        with suppress(HTTPError):
            parts = urllib3.util.parse_url(url)
        if not url.lower().startswith(("http:", "https:")) or parts.host in _OWN_ADDRESSES:
            receivers.append(Service(url, name))
        elif parts.host and " " not in url:
            receivers.append(Webhook(parts, name))
        else:
            raise SbcError(f"--notify: the URL of {name} has no valid host and port")
    return receivers


@contextmanager
def _without_logs() -> Iterator[None]:
    """Drop what the libraries log meanwhile, since it names the address. Apprise sends from threads of its own."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(drop)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(drop)
