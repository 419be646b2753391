"""Works out what the dynamic loader would say of a library, without running any of its code."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..dynamic import Linkage, read_linkage, read_symbols
from .model import first_few

DEFAULT_FOLDERS = (
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
)
LOADER_CACHE = "/etc/ld.so.cache"
#: A line of `ldconfig -p`.
CACHE_LINE = re.compile(r"\s*(\S+) \(.*x86-64.*\) => (.+)")
ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")


@dataclass
class Loading:
    """What loading one file comes to."""

    #: The file and every library that comes with it, in the loader's order.
    libraries: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    #: The libraries whose tables could not be read. With any, nothing is sure.
    unreadable: list[str] = field(default_factory=list)


class Loader:
    """Follows glibc's search, in a Python process that may already hold other libraries.

    `preloaded` are libraries that Python code loads by path, as torch and pip-installed ROCm do.
    Whether it will cannot be read from any table, so they are all taken to be there.
    """

    def __init__(self, preloaded: Iterable[str]) -> None:
        #: Every path that was read or looked for. While they stay the same, so do the answers.
        self.consulted = {LOADER_CACHE}
        self._linkages: dict[str, Linkage | None] = {}
        self._defined: dict[str, set[str] | None] = {}
        self._cache = _loader_cache()
        self._library_path = _folders(os.environ.get("LD_LIBRARY_PATH", ""))
        self._preloaded = sorted(preloaded)
        self._preloaded_by_name = defaultdict(list)
        for path in self._preloaded:
            if linkage := self._linkage(path):
                self._preloaded_by_name[linkage.soname or os.path.basename(path)].append(path)
        interpreter = os.path.realpath(sys.executable)
        #: The interpreter's own RPATH counts for everything that it loads.
        self._interpreter_rpath = self._rpath_of(interpreter)
        self._global = []
        for path in (interpreter, *os.environ.get("LD_PRELOAD", "").replace(":", " ").split()):
            self._global += self._follow_needs(path).libraries

    def load(self, path: str) -> Loading:
        """Find the libraries of `path`, and the versions and symbols that it needs of them."""
        loading = self._follow_needs(path)
        if loading.problems or loading.unreadable:
            return loading  # every symbol of a missing library would be reported too
        symbols = read_symbols(path)
        if symbols is None:
            loading.unreadable.append(path)
            return loading
        missing = self._still_undefined(symbols.undefined, loading)
        if missing and not loading.unreadable:
            loading.problems.append(f"nothing defines {first_few(sorted(missing), limit=3)}")
        return loading

    def _follow_needs(self, root: str) -> Loading:
        loading = Loading()
        found: dict[str, str | None] = {}
        waiting = deque([(root, self._interpreter_rpath)])
        while waiting:
            path, inherited_rpath = waiting.popleft()
            linkage = self._linkage(path)
            if linkage is None:
                loading.unreadable.append(path)
                continue
            loading.libraries.append(path)
            rpath = [*self._rpath_of(path), *inherited_rpath]
            who = "it" if path == root else f"its {os.path.basename(path)}"
            for name in linkage.needed:
                versions = linkage.needed_versions.get(name, set())
                if name not in found:
                    found[name] = self._find(name, versions, self._search_path(path, rpath))
                    if first_time := found[name]:
                        waiting.append((first_time, rpath))
                    else:
                        loading.problems.append(f"{who} needs {name}, which is not found")
                library = found[name]
                if library and (lacking := self._lacking_versions(library, versions)):
                    problem = f"{who} needs {first_few(lacking)}, which {library} lacks"
                    loading.problems.append(problem)
        return loading

    def _search_path(self, path: str, rpath: list[str]) -> list[str]:
        linkage = self._linkage(path)
        if linkage and linkage.runpath:
            return [*self._library_path, *_expanded(linkage.runpath, path)]
        return [*rpath, *self._library_path]

    def _find(self, name: str, versions: set[str], folders: list[str]) -> str | None:
        """Return the library that the search finds, unless only a preloaded one would do."""
        searched = next(filter(self._is_library, self._places(name, folders)), None)
        candidates = [searched] if searched else []
        candidates += self._preloaded_by_name.get(name, [])
        for candidate in candidates:
            if not self._lacking_versions(candidate, versions):
                return candidate
        return next(iter(candidates), None)

    def _places(self, name: str, folders: list[str]) -> Iterator[str]:
        if "/" in name:
            yield name
            return
        for folder in folders:
            yield os.path.join(folder, name)
        if name in self._cache:
            yield self._cache[name]
        for folder in DEFAULT_FOLDERS:
            yield os.path.join(folder, name)

    def _is_library(self, path: str) -> bool:
        """The loader passes over a 32-bit library, and goes on searching."""
        self.consulted.add(path)
        try:
            with open(path, "rb") as file:
                return file.read(5) != b"\x7fELF\x01"
        except OSError:
            return False

    def _lacking_versions(self, library: str, versions: set[str]) -> list[str]:
        linkage = self._linkage(library)
        if linkage is None or not linkage.defined_versions:
            return []  # of a library with no versions at all, the loader only warns
        return sorted(versions - linkage.defined_versions)

    def _still_undefined(self, undefined: set[str], loading: Loading) -> set[str]:
        missing = set(undefined)
        for library in (*self._global, *loading.libraries):
            if not missing:
                return missing
            if library not in self._defined:
                symbols = read_symbols(library)
                self._defined[library] = symbols.defined if symbols else None
            defined = self._defined[library]
            if defined is None:
                loading.unreadable.append(library)
            else:
                missing -= defined
        # These are many and seldom needed, so their symbols are not kept in memory.
        for library in self._preloaded_with_their_needs():
            if not missing:
                break
            if symbols := read_symbols(library):
                missing -= symbols.defined
        return missing

    def _preloaded_with_their_needs(self) -> Iterator[str]:
        seen = set()
        for path in self._preloaded:
            for library in self._follow_needs(path).libraries:
                if library not in seen:
                    seen.add(library)
                    yield library

    def _linkage(self, path: str) -> Linkage | None:
        if path not in self._linkages:
            self.consulted.add(path)
            self._linkages[path] = read_linkage(path)
        return self._linkages[path]

    def _rpath_of(self, path: str) -> list[str]:
        linkage = self._linkage(path)
        return _expanded(linkage.rpath, path) if linkage else []


def _folders(search_path: str) -> list[str]:
    return [folder for folder in re.split("[:;]", search_path) if folder]


def _expanded(folders: list[str], path: str) -> list[str]:
    """Put the folder of `path` in the place of $ORIGIN."""
    origin = os.path.dirname(path)
    return [ORIGIN.sub(lambda _: origin, folder) for folder in folders]


def _loader_cache() -> dict[str, str]:
    """Return the path of each library that ldconfig has listed."""
    program = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin:/bin")
    if program is None:
        return {}
    listing = subprocess.run([program, "-p"], capture_output=True, text=True, check=False)
    paths: dict[str, str] = {}
    for line in listing.stdout.splitlines():
        if match := CACHE_LINE.fullmatch(line):
            paths.setdefault(match[1], match[2])
    return paths
