"""The host's index settings, proxies and CA bundle, and downloads that use them."""

from __future__ import annotations

import configparser
import hashlib
import io
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from rocmimg import __version__, secrets, storage
from rocmimg.config import config_home
from rocmimg.errors import InputError, ServiceError
from rocmimg.textfiles import read_text, read_toml

if TYPE_CHECKING:
    import requests

MAX_DOWNLOAD_BYTES = 20 << 30
TIMEOUT_SECONDS = (15, 120)
_PASSED_ON = (
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
)
_UV_PASSED_ON = ("UV_INDEX_STRATEGY", "UV_INSECURE_HOST", "UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES")


@dataclass(frozen=True)
class HostSettings:
    #: None leaves the choice to uv.
    default_index: str | None = None
    extra_indexes: tuple[str, ...] = ()
    ca_bundle: str | None = None
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def discover(cls) -> HostSettings:
        """Variables go before uv's files, and those before pip's."""
        env, files = os.environ, _pip_indexes() | _uv_indexes()
        default = (
            env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL") or env.get("PIP_INDEX_URL") or files.get("default")
        )
        extras = (
            env.get("UV_INDEX") or env.get("UV_EXTRA_INDEX_URL") or env.get("PIP_EXTRA_INDEX_URL") or files.get("extra")
        )
        # A folder on this machine cannot be reached from inside a build.
        remote = tuple(url for url in (extras or "").split() if "http://" in url or "https://" in url)
        bundle = next(filter(None, map(env.get, ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"))), None)
        if bundle and not os.path.isfile(bundle):
            raise InputError(f"the CA bundle {bundle} does not exist", "Correct or unset SSL_CERT_FILE.")
        variables = {name: env[name] for name in (*_PASSED_ON, *_UV_PASSED_ON) if env.get(name)}
        for name, value in env.items():
            if name.startswith("UV_INDEX_") and name.endswith(("_USERNAME", "_PASSWORD")):
                variables[name] = value
                secrets.hide(value if name.endswith("_PASSWORD") else None)
        for url in filter(None, (default, *remote, *variables.values())):
            if "://" in url:
                secrets.hide(urlsplit(url).password)
        return cls(default, remote, bundle, variables)

    @property
    def indexes(self) -> list[str]:
        """Without credentials, fit for cache keys."""
        return [secrets.without_credentials(url) for url in filter(None, (self.default_index, *self.extra_indexes))]

    def installer_env(self) -> dict[str, str]:
        """For uv, here and in the build. It may hold credentials, so it travels only as a secret."""
        indexes = {"UV_DEFAULT_INDEX": self.default_index, "UV_INDEX": " ".join(self.extra_indexes)}
        return self.variables | {name: value for name, value in indexes.items() if value}

    def build_secrets(self, folder: Path, jobs: int | None = None) -> dict[str, Path]:
        """The files that a build mounts, by id. They are in no layer and no cache key."""
        found = {"ca": Path(self.ca_bundle)} if self.ca_bundle else {}
        if settings := {key: value for key, value in {"env": self.installer_env(), "jobs": jobs}.items() if value}:
            folder.chmod(0o700)
            found["rocmimg"] = folder / f"{storage.digest(self.indexes)[:16]}.json"
            storage.write_text(found["rocmimg"], json.dumps(settings))
        return found

    def credentials_for(self, url: str) -> tuple[str, str] | None:
        for entry in filter(None, (self.default_index, *self.extra_indexes)):
            name, _, address = entry.partition("=") if not entry.startswith("http") else ("", "", entry)
            index, wanted = urlsplit(address), urlsplit(url)
            prefix = f"UV_INDEX_{name.upper().replace('-', '_')}"
            user = self.variables.get(f"{prefix}_USERNAME") or unquote(index.username or "")
            if user and (index.scheme, index.hostname, index.port) == (wanted.scheme, wanted.hostname, wanted.port):
                return user, self.variables.get(f"{prefix}_PASSWORD") or unquote(index.password or "")
        return None


def _uv_indexes() -> dict[str, str]:
    found: dict[str, str] = {}
    chosen = os.environ.get("UV_CONFIG_FILE")
    for path in [Path(chosen)] if chosen else [Path("/etc/uv/uv.toml"), config_home() / "uv/uv.toml"]:
        table = read_toml(path) if path.is_file() else {}
        table |= table.get("pip", {})
        extras, default = list(table.get("extra-index-url", [])), table.get("index-url")
        for index in table.get("index", []):
            entry = f"{index['name']}={index['url']}" if "name" in index else index["url"]
            if index.get("default"):
                default = entry
            elif not index.get("explicit"):
                extras.append(entry)
        found |= {key: value for key, value in {"default": default, "extra": " ".join(extras)}.items() if value}
    return found


def _pip_indexes() -> dict[str, str]:
    chosen, parser = os.environ.get("PIP_CONFIG_FILE"), configparser.RawConfigParser(strict=False)
    paths = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf")]
    paths += [Path(chosen)] if chosen else [Path.home() / ".pip/pip.conf", config_home() / "pip/pip.conf"]
    for path in [] if chosen == os.devnull else filter(Path.is_file, paths):
        try:
            parser.read_string(read_text(path), str(path))
        except configparser.Error as error:
            raise InputError(f"cannot read pip's settings in {path}", "Correct that file.") from error
    options = {"default": "index-url", "extra": "extra-index-url"}
    return {
        key: parser.get(section, option)
        for section in ("global", "install")
        for key, option in options.items()
        if parser.has_option(section, option)
    }


def http_session(settings: HostSettings) -> requests.Session:
    """With the one retry policy: a few tries, never a long wait, and the last answer handed back as it is."""
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3.util import Retry

    class BoundedRetry(Retry):
        def parse_retry_after(self, retry_after: str) -> float:
            return min(super().parse_retry_after(retry_after), 10)

    retry = BoundedRetry(3, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False)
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
        response = self.session.get(self.url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
        if response.status_code != 206 or not re.search(r"/\d+$", response.headers.get("Content-Range", "")):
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
            response = session.get(url, stream=True, timeout=TIMEOUT_SECONDS, auth=auth, headers=headers)
            if not response.ok:
                raise ServiceError(
                    f"{shown} answered {response.status_code}", "Check the address and your credentials."
                )
            for chunk in response.iter_content(1 << 20):
                size += len(chunk)
                if size > MAX_DOWNLOAD_BYTES:
                    raise InputError(
                        f"{shown} is over the limit of {MAX_DOWNLOAD_BYTES >> 30} GiB", "Check the address."
                    )
                digest.update(chunk)
                target.write(chunk)
    except requests.RequestException as error:
        hint = "Check the network, your proxy settings and SSL_CERT_FILE."
        raise ServiceError(f"cannot download {shown}: {secrets.redact(str(error))}", hint) from error
    return digest.hexdigest()
