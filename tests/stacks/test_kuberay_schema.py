"""A real API server judges the RayJob by KubeRay's own definition of it."""

import pytest
import yaml

from tests.stacks.substitutes import is_reachable
from tests.support.clusters import POD_VARIANTS, exported
from tests.support.daemons import wait_until
from tests.support.kubernetes import api_server
from tests.support.repositories import git

KUBERAY = "https://github.com/ray-project/kuberay"
RELEASE_1_7_0 = "59d663aeec13760646da3db9c1cf8cfe883e30b7"
DEFINITION = "ray-operator/config/crd/bases/ray.io_rayjobs.yaml"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
RAY_JOBS = "/apis/ray.io/v1/namespaces/default/rayjobs"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    if not is_reachable(KUBERAY):
        pytest.skip(f"cannot reach {KUBERAY}")
    folder = tmp_path_factory.mktemp("kuberay")
    git(folder, "init", "-q")
    git(folder, "remote", "add", "origin", KUBERAY)
    git(folder, "fetch", "--depth=1", "--filter=blob:none", "origin", RELEASE_1_7_0)
    definition = git(folder, "show", f"{RELEASE_1_7_0}:{DEFINITION}")
    with api_server(folder) as api:
        assert api.create(DEFINITIONS, yaml.safe_load(definition), for_real=True) == ""
        wait_until(lambda: api.has(RAY_JOBS), "the server knows RayJobs", 60)
        yield api


@pytest.mark.parametrize("variant", POD_VARIANTS)
def test_ray_job_is_accepted(api, cli, monkeypatch, variant):
    assert api.create(RAY_JOBS, exported(cli, monkeypatch, "kuberay", variant)) == ""


def test_schema_refuses_a_misspelt_field(api, cli, monkeypatch):
    job = exported(cli, monkeypatch, "kuberay", "plain")
    job["spec"]["rayClusterSpec"]["workerGroups"] = []
    assert "unknown field" in api.create(RAY_JOBS, job)
