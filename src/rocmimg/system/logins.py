"""Finds the login for an index in the places where uv and pip look.

A build has no netrc file and no keyring, so logins are looked up here and handed to it.
"""

from __future__ import annotations

import functools
import netrc
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from rocmimg import secrets
from rocmimg.errors import InputError
from rocmimg.system import process
from rocmimg.system.indexes import Index, Login, login_in, with_login


def find_login(index: Index, *, use_keyring: bool) -> Login | None:
    """Look in the address, then in uv's variables for its name, in netrc, and in the keyring."""
    login = login_in(index.url)
    if not (login and login.password):
        login = _in_variables(index.name) or login
    if not (login and login.password):
        login = _in_netrc(index.url, login) or login
    if login and not login.password and use_keyring:
        login = _in_keyring(with_login(index.url, None), login.user) or login
    if login:
        secrets.hide(login.password)
    return login


def _in_variables(name: str) -> Login | None:
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name.upper())
    user = os.environ.get(f"{prefix}_USERNAME", "")
    password = os.environ.get(f"{prefix}_PASSWORD", "")
    if name and (user or password):
        return Login(user, password)
    return None


def _in_netrc(url: str, known: Login | None) -> Login | None:
    path = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
    if not path.is_file():
        return None
    try:
        entry = netrc.netrc(path).authenticators(urlsplit(url).hostname or "")
    except (netrc.NetrcParseError, UnicodeError):
        # The parser's own message may quote a password.
        raise InputError(f"{path} is not a valid netrc file", "Correct it.") from None
    if entry is None:
        return None
    user, _, password = entry
    if known and known.user != user:
        return None
    return Login(user, password or "")


@functools.cache
def _in_keyring(url: str, user: str) -> Login | None:
    """Ask the `keyring` program for the whole address, and then for its host, as uv does."""
    if not shutil.which("keyring"):
        message = "the keyring provider is `subprocess`, and there is no `keyring` on PATH"
        raise InputError(message, "Install it, or unset UV_KEYRING_PROVIDER.")
    for service in (url, urlsplit(url).netloc):
        done = process.run(["keyring", "get", service, user])
        if done.status == 0 and done.stdout.strip():
            return Login(user, done.stdout.rstrip("\n"))
    return None
