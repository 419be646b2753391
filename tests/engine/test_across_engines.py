"""What one engine wrote holds on the others."""

import json

from tests.support.containers import new_tag
from tests.support.engines import EngineUser
from tests.support.packages import project_files, write_files


def test_lock_on_a_local_base_holds_in_both_docker_stores_and_podman(tmp_path, index):
    first, *others = (EngineUser(name, tmp_path) for name in ("docker", "docker-containerd", "podman"))
    base, project = first.import_tiny_base(new_tag()), write_files(tmp_path / "app", project_files("app"))
    flags, lock = [project, "--arch=gfx942", f"--base={base}"], project / "app-gfx942.lock"
    first.rocmimg("lock", *flags)
    first.call("save", "--output=base.tar", base)
    for other in others:
        other.call("load", "--input=base.tar")
        assert "out of date" not in other.rocmimg("plan", *flags, "--locked").err

    as_release_0_1_0_wrote_it = json.loads(lock.read_text())
    del as_release_0_1_0_wrote_it["base"]["content"]
    lock.write_text(json.dumps(as_release_0_1_0_wrote_it))
    assert "out of date" not in first.rocmimg("plan", *flags, "--locked").err

    first.rocmimg("lock", *flags, "--upgrade")
    first.import_tiny_base(base)
    assert "made for another base" in first.rocmimg("plan", *flags, "--locked", status=3).err
