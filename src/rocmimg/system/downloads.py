"""HTTP with the host's settings. `requests` is imported late, since a cached build does not need it."""

from __future__ import annotations

import hashlib
import io
import re
from typing import IO, TYPE_CHECKING, Any

from rocmimg import __version__, secrets
from rocmimg.errors import InputError, ServiceError, SilenceError
from rocmimg.system.index_settings import HostSettings
from rocmimg.system.settings import silence_limit

if TYPE_CHECKING:
    import requests

MAX_DOWNLOAD_BYTES = 20 << 30
CONNECT_SECONDS = 15


def timeouts() -> tuple[float, float]:
    """How long to wait for a connection, and for the next bytes."""
    return min(CONNECT_SECONDS, silence_limit()), silence_limit()


def http_session(settings: HostSettings) -> requests.Session:
    """With the one retry policy: a few tries, never a long wait, and the last answer handed back as it is."""
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3.exceptions import ReadTimeoutError
    from urllib3.util import Retry

    class BoundedRetry(Retry):
        def parse_retry_after(self, retry_after: str) -> float:
            return min(super().parse_retry_after(retry_after), 10)

        def increment(self, *arguments: Any, **details: Any) -> BoundedRetry:
            if isinstance(
                details.get("error"), ReadTimeoutError
            ):  # trying again would multiply the limit
                raise details["error"]
            return super().increment(*arguments, **details)

    retry = BoundedRetry(
        3, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    session.headers["User-Agent"] = f"rocmimg/{__version__}"
    session.verify = settings.ca_bundle or True
    return session


class RemoteFile(io.RawIOBase):
    """Reads parts of a file by range requests, and raises OSError if the server will not do that."""

    def __init__(self, url: str, settings: HostSettings) -> None:
        self.url, self.session, self.position = url, http_session(settings), 0
        self.session.auth = settings.credentials_for(url)
        self.size = int(self._request(0, 0).headers["Content-Range"].rpartition("/")[2])

    def _request(self, first: int, last: int) -> requests.Response:
        headers = {"Range": f"bytes={first}-{last}", "Accept-Encoding": "identity"}
        response = self.session.get(self.url, headers=headers, stream=True, timeout=timeouts())
        if response.status_code != 206 or not re.search(
            r"/\d+$", response.headers.get("Content-Range", "")
        ):
            response.close()
            raise OSError("no range requests")
        response.content  # noqa: B018 (frees the connection for the next one)
        return response

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        last = min(self.position + len(buffer), self.size) - 1
        data = self._request(self.position, last).content if last >= self.position else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self) -> None:
        self.session.close()
        super().close()


def download(url: str, target: IO[bytes], settings: HostSettings) -> str:
    """Write the body to `target` and return its SHA-256."""
    import requests

    digest, size, shown = hashlib.sha256(), 0, secrets.redact(url)
    try:
        with http_session(settings) as session:
            # "identity", or a .tar.gz may arrive unpacked and miss its hash.
            headers, auth = {"Accept-Encoding": "identity"}, settings.credentials_for(url)
            response = session.get(url, stream=True, timeout=timeouts(), auth=auth, headers=headers)
            if not response.ok:
                raise ServiceError(
                    f"{shown} answered {response.status_code}",
                    "Check the address and your credentials.",
                )
            for chunk in response.iter_content(1 << 20):
                size += len(chunk)
                if size > MAX_DOWNLOAD_BYTES:
                    raise InputError(
                        f"{shown} is over the limit of {MAX_DOWNLOAD_BYTES >> 30} GiB",
                        "Check the address.",
                    )
                digest.update(chunk)
                target.write(chunk)
    except requests.ReadTimeout as error:
        raise SilenceError(shown, silence_limit()) from error
    except requests.RequestException as error:
        hint = "Check the network, your proxy settings and SSL_CERT_FILE."
        raise ServiceError(
            f"cannot download {shown}: {secrets.redact(str(error))}", hint
        ) from error
    return digest.hexdigest()
