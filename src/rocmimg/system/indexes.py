"""A package index, as the host's settings or a project name one."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from rocmimg.errors import InputError
from rocmimg.secrets import without_credentials


class Role(enum.Enum):
    """Which packages an index is asked for."""

    #: All that no other index has.
    DEFAULT = enum.auto()
    #: uv's extra index. If it has a name at all, no later index is asked for that name.
    FIRST = enum.auto()
    #: pip's extra index. Its releases compete with those of the others, and the newest wins.
    MERGED = enum.auto()
    #: Only the packages that are pinned to it.
    EXPLICIT = enum.auto()


@dataclass(frozen=True)
class Login:
    """A user and a password. A token may stand in either."""

    user: str
    password: str = ""


@dataclass(frozen=True)
class Index:
    """An index, and how it is to be used."""

    #: It may hold a login.
    url: str
    role: Role = Role.EXPLICIT
    name: str = ""
    #: One page of links, as for --find-links.
    flat: bool = False
    #: False if `exclude-newer` does not apply to it.
    dated: bool = True
    #: HTTP statuses that only mean "not here".
    ignored_errors: tuple[int, ...] = ()

    @classmethod
    def from_uv_table(cls, table: object, place: str) -> Index:
        """Read an entry of uv's `index` setting. `place` names it in messages."""
        if not isinstance(table, dict) or not isinstance(table.get("url"), str):
            raise InputError(f"{place}: an index has no `url`", "Give each one a url.")
        role = Role.FIRST
        if table.get("explicit"):
            role = Role.EXPLICIT
        elif table.get("default"):
            role = Role.DEFAULT
        return cls(
            url=table["url"],
            role=role,
            name=str(table.get("name", "")),
            flat=table.get("format") == "flat",
            dated=table.get("exclude-newer") is not False,
            ignored_errors=tuple(table.get("ignore-error-codes", ())),
        )

    @property
    def address(self) -> str:
        """Its URL without credentials, as locks and plans give it."""
        return plain_address(self.url)

    @property
    def is_remote(self) -> bool:
        """Whether a build can reach it, which it cannot a folder on this machine."""
        return self.url.startswith(("http://", "https://"))

    def undated_if_among(self, addresses: Iterable[str]) -> Index:
        """Return it exempt from `exclude-newer`, if its address is one of these."""
        if self.address in map(plain_address, addresses):
            return replace(self, dated=False)
        return self


def indexes_in_uv_settings(table: Mapping[str, Any], place: str) -> list[Index]:
    """Read the indexes of a uv.toml or a [tool.uv] table, in the order in which uv asks them."""
    entries = table.get("index", [])
    if not isinstance(entries, list):
        raise InputError(f"{place}: `index` must be a list of tables", "Write it as [[index]].")
    indexes = [Index.from_uv_table(entry, place) for entry in entries]
    indexes += [Index(str(url), Role.FIRST) for url in table.get("extra-index-url", [])]
    indexes += [Index(str(url), Role.MERGED, flat=True) for url in table.get("find-links", [])]
    if url := table.get("index-url"):
        indexes.append(Index(str(url), Role.DEFAULT))
    return indexes


def plain_address(url: str) -> str:
    """Return the form of an index's URL by which two are compared."""
    return without_credentials(url).rstrip("/")


def same_server(url: str, other: str) -> bool:
    """Say whether a login for one address may be sent to the other."""
    first = urlsplit(url)
    second = urlsplit(other)
    return (first.scheme, first.netloc.rpartition("@")[2].lower()) == (
        second.scheme,
        second.netloc.rpartition("@")[2].lower(),
    )


def login_in(url: str) -> Login | None:
    """Return the login that an address holds, if any."""
    parts = urlsplit(url)
    if not parts.username and not parts.password:
        return None
    return Login(unquote(parts.username or ""), unquote(parts.password or ""))


def with_login(url: str, login: Login | None) -> str:
    """Return an address with this login, or with none, in place of its own."""
    parts = urlsplit(url)
    server = parts.netloc.rpartition("@")[2]
    if login:
        server = f"{quote(login.user, safe='')}:{quote(login.password, safe='')}@{server}"
    return parts._replace(netloc=server).geturl()
