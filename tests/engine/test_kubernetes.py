"""A real API server judges the Job, and each pod of a RayJob. tests/stacks has KubeRay's schema."""

import pytest

from tests.support.clusters import POD_VARIANTS, exported
from tests.support.kubernetes import api_server

JOBS = "/apis/batch/v1/namespaces/default/jobs"
PODS = "/api/v1/namespaces/default/pods"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        yield api


@pytest.mark.parametrize("variant", POD_VARIANTS)
def test_job_is_accepted(api, cli, monkeypatch, variant):
    assert api.create(JOBS, exported(cli, monkeypatch, "kubernetes", variant)) == ""


@pytest.mark.parametrize("variant", POD_VARIANTS)
def test_each_pod_of_a_ray_job_is_accepted(api, cli, monkeypatch, variant):
    spec = exported(cli, monkeypatch, "kuberay", variant)["spec"]
    cluster = spec["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", [])]
    for template in [spec["submitterPodTemplate"], *(group["template"] for group in groups)]:
        metadata = {"name": "pod", **template.get("metadata", {})}
        assert api.create(PODS, {"metadata": metadata, "spec": template["spec"]}) == ""


def test_server_refuses_a_misspelt_field(api, cli, monkeypatch):
    job = exported(cli, monkeypatch, "kubernetes", "plain")
    job["spec"]["template"]["spec"]["toleration"] = []
    assert "unknown field" in api.create(JOBS, job)
