"""`rocmimg prune` on upstream's own manifests, at the commits that the recipes name."""

import pytest

from rocmimg.recipe.load import load_target
from tests.stacks.substitutes import is_reachable
from tests.support.repositories import git

STACKS = ["astraflow", "miles", "openrlhf", "skyrl", "slime", "trl", "verl", "vime"]


def manifests(stack, folder):
    target = load_target(stack)
    source = target.for_arch(target.archs[0]).source
    url, commit = source.git, source.rev
    if not is_reachable(url):
        pytest.skip(f"cannot reach {url}")
    git(folder, "init", "-q")
    git(folder, "fetch", "--depth=1", url, commit)
    listed = git(folder, "ls-tree", "--name-only", commit, "pyproject.toml", "requirements.txt")
    git(folder, "checkout", commit, "--", *listed.split())
    return [folder / name for name in listed.split()]


@pytest.mark.parametrize("stack", STACKS)
def test_upstream_manifests_prune_once_and_for_all(cli, tmp_path_factory, tmp_path, stack):
    files = manifests(stack, tmp_path_factory.mktemp(stack))
    assert files
    for file in files:
        pruned = tmp_path / file.name
        assert cli("prune", file, "-o", pruned).status == 0
        again = cli("prune", pruned, "--json").json
        assert again == {"text": pruned.read_text(), "changes": []}
        for name in ("torch", "vllm", "flash-attn", "flashinfer-python"):
            assert f'"{name}==' not in again["text"]
