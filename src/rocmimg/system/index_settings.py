"""The host's index settings, proxies and CA bundle."""

from __future__ import annotations

import configparser
import json
import os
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
            env.get("UV_DEFAULT_INDEX")
            or env.get("UV_INDEX_URL")
            or env.get("PIP_INDEX_URL")
            or files.get("default")
        )
        extras = (
            env.get("UV_INDEX")
            or env.get("UV_EXTRA_INDEX_URL")
            or env.get("PIP_EXTRA_INDEX_URL")
            or files.get("extra")
        )
        # A folder on this machine cannot be reached from inside a build.
        remote = tuple(
            url for url in (extras or "").split() if "http://" in url or "https://" in url
        )
        bundle = next(
            filter(None, map(env.get, ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"))), None
        )
        if bundle and not os.path.isfile(bundle):
            raise InputError(
                f"the CA bundle {bundle} does not exist", "Correct or unset SSL_CERT_FILE."
            )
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
        return [
            secrets.without_credentials(url)
            for url in filter(None, (self.default_index, *self.extra_indexes))
        ]

    def installer_env(self) -> dict[str, str]:
        """For uv, here and in the build. It may hold credentials, so it travels only as a secret."""
        indexes = {"UV_DEFAULT_INDEX": self.default_index, "UV_INDEX": " ".join(self.extra_indexes)}
        return self.variables | {name: value for name, value in indexes.items() if value}

    def build_secrets(self, folder: Path, jobs: int | None = None) -> dict[str, Path]:
        """The files that a build mounts, by id. They are in no layer and no cache key."""
        found = {"ca": Path(self.ca_bundle)} if self.ca_bundle else {}
        if settings := {
            key: value
            for key, value in {"env": self.installer_env(), "jobs": jobs}.items()
            if value
        }:
            folder.chmod(0o700)
            found["rocmimg"] = folder / f"{storage.digest(self.indexes)[:16]}.json"
            storage.write_text(found["rocmimg"], json.dumps(settings))
        return found

    def credentials_for(self, url: str) -> tuple[str, str] | None:
        for entry in filter(None, (self.default_index, *self.extra_indexes)):
            name, _, address = (
                entry.partition("=") if not entry.startswith("http") else ("", "", entry)
            )
            index, wanted = urlsplit(address), urlsplit(url)
            prefix = f"UV_INDEX_{name.upper().replace('-', '_')}"
            user = self.variables.get(f"{prefix}_USERNAME") or unquote(index.username or "")
            if user and (index.scheme, index.hostname, index.port) == (
                wanted.scheme,
                wanted.hostname,
                wanted.port,
            ):
                return user, self.variables.get(f"{prefix}_PASSWORD") or unquote(
                    index.password or ""
                )
        return None


def _uv_indexes() -> dict[str, str]:
    found: dict[str, str] = {}
    chosen = os.environ.get("UV_CONFIG_FILE")
    for path in (
        [Path(chosen)] if chosen else [Path("/etc/uv/uv.toml"), config_home() / "uv/uv.toml"]
    ):
        table = read_toml(path) if path.is_file() else {}
        table |= table.get("pip", {})
        extras, default = list(table.get("extra-index-url", [])), table.get("index-url")
        for index in table.get("index", []):
            entry = f"{index['name']}={index['url']}" if "name" in index else index["url"]
            if index.get("default"):
                default = entry
            elif not index.get("explicit"):
                extras.append(entry)
        found |= {
            key: value
            for key, value in {"default": default, "extra": " ".join(extras)}.items()
            if value
        }
    return found


def _pip_indexes() -> dict[str, str]:
    chosen, parser = os.environ.get("PIP_CONFIG_FILE"), configparser.RawConfigParser(strict=False)
    paths = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf")]
    paths += (
        [Path(chosen)]
        if chosen
        else [Path.home() / ".pip/pip.conf", config_home() / "pip/pip.conf"]
    )
    for path in [] if chosen == os.devnull else filter(Path.is_file, paths):
        try:
            parser.read_string(read_text(path), str(path))
        except configparser.Error as error:
            raise InputError(
                f"cannot read pip's settings in {path}", "Correct that file."
            ) from error
    options = {"default": "index-url", "extra": "extra-index-url"}
    return {
        key: parser.get(section, option)
        for section in ("global", "install")
        for key, option in options.items()
        if parser.has_option(section, option)
    }
