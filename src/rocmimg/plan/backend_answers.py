"""What build backends have said in one base. Stored with a lock, it spares a plan the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rocmimg.secrets import has_credentials
from rocmimg.system import storage

#: Begins the key of an answer about a working folder, which the next edit makes worthless.
_OF_A_FOLDER = "folder-"


@dataclass
class BackendAnswers:
    """The METADATA of packages that do not state it, by the hash of the question."""

    #: The answers that are taken as they are. With the base at hand, there are none.
    stored: Mapping[str, str] = field(default_factory=dict)
    #: Those that this run used.
    used: dict[str, str] = field(default_factory=dict)

    def get(self, question: str, ask: Callable[[], str], *, of_a_folder: bool) -> str:
        """Return the stored or the cached answer, or else call `ask`."""
        key = _OF_A_FOLDER + question if of_a_folder else question
        text = self.stored.get(key) or str(storage.cached_json("metadata", key, ask))
        headers = text.partition("\n\n")[0]
        if not has_credentials(headers):
            self.used[key] = headers
        return text

    def together_with(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """Return the answers to keep. A run that reused a resolution asked about no sdist."""
        lasting = {key: text for key, text in earlier.items() if not key.startswith(_OF_A_FOLDER)}
        return dict(sorted((lasting | self.used).items()))
