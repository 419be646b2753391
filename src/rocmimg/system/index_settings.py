"""The host's index settings, proxies and CA bundle."""

from __future__ import annotations

import configparser
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rocmimg import secrets
from rocmimg.errors import InputError
from rocmimg.system import storage
from rocmimg.system.settings import config_home
from rocmimg.system.textfiles import read_text, read_toml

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
class _Indexes:
    """What one source of settings says. An entry is an address, or `name=address`."""

    default: str | None = None
    extra: Sequence[str] = ()


@dataclass(frozen=True)
class HostSettings:
    """How this machine reaches package indexes. Planning and the build both use it."""

    #: None leaves the choice to uv.
    default_index: str | None = None
    extra_indexes: tuple[str, ...] = ()
    ca_bundle: str | None = None
    #: Proxies, uv's network settings, and the logins for named indexes.
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def discover(cls) -> HostSettings:
        """Read the settings. Variables go before uv's files, and those before pip's."""
        default = None
        extra: Sequence[str] = ()
        for source in (_indexes_in_variables(), *_indexes_in_uv_files(), _indexes_in_pip_files()):
            default = default or source.default
            extra = extra or source.extra
        # A folder on this machine cannot be reached from inside a build.
        remote = tuple(url for url in extra if "http://" in url or "https://" in url)
        variables = _variables_to_pass_on()
        for url in (default or "", *remote, *variables.values()):
            if "://" in url:
                secrets.hide(urlsplit(url).password)
        return cls(default, remote, _ca_bundle(), variables)

    @property
    def _entries(self) -> list[str]:
        return list(filter(None, (self.default_index, *self.extra_indexes)))

    @property
    def indexes(self) -> list[str]:
        """The indexes without their credentials, fit for cache keys."""
        return [secrets.without_credentials(entry) for entry in self._entries]

    def installer_env(self) -> dict[str, str]:
        """Return the variables for uv. They may hold credentials, so they travel as a secret."""
        variables = dict(self.variables)
        if self.default_index:
            variables["UV_DEFAULT_INDEX"] = self.default_index
        if self.extra_indexes:
            variables["UV_INDEX"] = " ".join(self.extra_indexes)
        return variables

    def build_secrets(self, folder: Path, jobs: int | None = None) -> dict[str, Path]:
        """Return the files that a build mounts, by id. They are in no layer and no cache key."""
        files = {}
        if self.ca_bundle:
            files["ca"] = Path(self.ca_bundle)
        settings = {"env": self.installer_env(), "jobs": jobs}
        if given := {key: value for key, value in settings.items() if value}:
            folder.chmod(0o700)
            files["rocmimg"] = folder / f"{storage.digest(self.indexes)[:16]}.json"
            storage.write_text(files["rocmimg"], json.dumps(given))
        return files

    def credentials_for(self, url: str) -> tuple[str, str] | None:
        """Return the user and password of the index that is on the same server as `url`."""
        for entry in self._entries:
            name = ""
            address = entry
            if not entry.startswith("http"):
                name, _, address = entry.partition("=")
            index = urlsplit(address)
            prefix = f"UV_INDEX_{name.upper().replace('-', '_')}"
            user = self.variables.get(f"{prefix}_USERNAME") or unquote(index.username or "")
            password = self.variables.get(f"{prefix}_PASSWORD") or unquote(index.password or "")
            if user and _server(address) == _server(url):
                return user, password
        return None


def _server(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port


def _first_set(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _ca_bundle() -> str | None:
    bundle = _first_set("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT")
    if bundle and not os.path.isfile(bundle):
        hint = "Correct or unset SSL_CERT_FILE."
        raise InputError(f"the CA bundle {bundle} does not exist", hint)
    return bundle


def _variables_to_pass_on() -> dict[str, str]:
    variables = {}
    for name, value in sorted(os.environ.items()):
        is_login = name.startswith("UV_INDEX_") and name.endswith(("_USERNAME", "_PASSWORD"))
        if is_login or (value and name in (*_PASSED_ON, *_UV_PASSED_ON)):
            variables[name] = value
        if is_login and name.endswith("_PASSWORD"):
            secrets.hide(value)
    return variables


def _indexes_in_variables() -> _Indexes:
    default = _first_set("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
    extra = _first_set("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL") or ""
    return _Indexes(default, extra.split())


def _indexes_in_uv_files() -> Iterator[_Indexes]:
    """Yield the user's settings, and then the machine's."""
    paths = [config_home() / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        paths = [Path(chosen)]
    for path in filter(Path.is_file, paths):
        table = read_toml(path)
        table |= table.get("pip", {})
        default = table.get("index-url")
        extra = list(table.get("extra-index-url", []))
        for index in table.get("index", []):
            entry = f"{index['name']}={index['url']}" if "name" in index else index["url"]
            if index.get("default"):
                default = entry
            elif not index.get("explicit"):
                extra.append(entry)
        yield _Indexes(default, extra)


def _indexes_in_pip_files() -> _Indexes:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return _Indexes()
    paths = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf")]
    if chosen:
        paths.append(Path(chosen))
    else:
        paths += [Path.home() / ".pip/pip.conf", config_home() / "pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    for path in filter(Path.is_file, paths):
        try:
            parser.read_string(read_text(path), str(path))
        except configparser.Error as error:
            message = f"cannot read pip's settings in {path}"
            raise InputError(message, "Correct that file.") from error

    def setting(option: str) -> str:
        return parser.get("install", option, fallback=parser.get("global", option, fallback=""))

    return _Indexes(setting("index-url") or None, setting("extra-index-url").split())
