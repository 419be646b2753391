"""An engine that only knows which images exist, to plan, lock and render in milliseconds."""

from dataclasses import replace

from rocmimg.image.model import Image
from rocmimg.image.reference import Reference
from tests.support.planning import modelled


class FakeEngine:
    name = "docker"

    def __init__(self, monkeypatch, folder):
        self.images = {}
        (folder / "fingerprints").touch()
        self.inventory = replace(modelled(), fingerprints=folder / "fingerprints")
        monkeypatch.setattr("rocmimg.build.job.find_engine", lambda _: self)
        monkeypatch.setattr("rocmimg.build.planning.take_inventory", lambda *_: self.inventory)

    def pull(self, name, letter):
        """Point the name at an image whose digest repeats that letter, and return the digest."""
        exact = Reference.parse(name).at(f"sha256:{letter * 64}")
        self.images[name] = self.images[str(exact)] = Image(
            letter * 64, [str(exact)], [name], {}, {}, ""
        )
        return exact.digest

    def inspect(self, name):
        return self.images.get(name)

    def came_from_registry(self, *_):
        return True

    def prepare_context(self, *_):
        return []
