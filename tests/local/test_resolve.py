"""The plan, with real uv against an index of tiny wheels."""

import datetime

import pytest

from rocmimg.errors import BuildError, RefusedError, ServiceError
from rocmimg.image.inventory import Installed
from tests.support.packages import project_files
from tests.support.planning import finding, locked, modelled

NUMPY = Installed("numpy", "2.2.6")
SGLANG = Installed(
    "sglang",
    "0.5.12",
    ['transformers==5.6.0; extra == "srt-hip"', 'openai==2.6.1; extra == "srt-hip"'],
    "editable",
)
SERVING = (SGLANG, Installed("transformers", "5.6.0"), Installed("openai", "2.6.1"))


def refusal(call, *arguments, **options):
    with pytest.raises(RefusedError) as caught:
        call(*arguments, **options)
    return f"{caught.value}\n{caught.value.hint}"


def test_base_holds_a_package_back_and_the_plan_says_so(plan, index):
    index.wheel("a", "1.0", ["torch>=2.9"])
    index.wheel("a", "2.0", ["torch>=2.14"])
    index.wheel("torch", "2.14.0")
    result = plan("a")
    assert locked(result) == {"a": "1.0"}
    row = finding(result, "held-back", "a")
    assert (row.subject, row.reason) == (
        "a 1.0, not 2.0",
        "2.0 needs torch>=2.14, and the base has 2.10.0+rocm7.2",
    )
    assert not index.downloads("torch")


def test_no_release_fits_and_the_suggested_line_forces_it(plan, index):
    index.wheel("top", "1.0", ["a"])
    index.wheel("a", "2.0", ["torch>=2.14"])
    message = refusal(plan, "top")
    assert all(
        words in message for words in ("depend", "top", "torch>=2.14", 'override = ["torch"]')
    )
    forced = plan("top", recipe={"override": ["torch"]})
    assert locked(forced) == {"a": "2.0", "top": "1.0"}
    assert finding(forced, "overruled", "torch").reason == "a asks for it, and gets 2.10.0+rocm7.2"


@pytest.mark.parametrize("wanted", ["triton", "triton>=3", "triton==3.6.0", "pytorch-triton-rocm"])
def test_no_second_triton(plan, index, wanted):
    index.wheel("liger", "1.0", [wanted])
    index.wheel("triton", "3.6.0")
    index.wheel("triton", "3.9.0")
    assert locked(plan("liger")) == {"liger": "1.0"}


@pytest.mark.parametrize("version", ["2.10.0+git8514f05", "2.9.0a0+git7bcbafe"])
def test_builds_without_rocm_in_their_version_are_kept(plan, index, version):
    base = modelled(stock=(Installed("torch", version, rocm=True), Installed("triton", "3.6.0")))
    index.wheel("a", "1.0", ["torch>=2.9", "triton"])
    index.wheel("torch", "2.14.0")
    index.wheel("triton", "3.6.0", ["never-there"], tag="cp312-cp312-manylinux_2_28_x86_64")
    result = plan("torch>=2.9", "a", base=base)
    assert locked(result) == {"a": "1.0"}
    assert not finding(result, "dropped", "torch").warning
    assert {f"torch=={version}", "triton==3.6.0"} <= set(result.constraints.splitlines())


def test_pin_that_the_base_does_not_meet_is_a_warning_with_both_versions(plan):
    row = finding(plan("torch==2.11.0"), "dropped", "torch")
    assert row.warning
    assert row.reason == "the base provides 2.10.0+rocm7.2, but the project asks for ==2.11.0"


def test_inherited_break_is_reported_once_and_left_alone(plan, index):
    base = modelled(
        Installed("vllm", "0.23.0", ["xgrammar"]),
        Installed("xgrammar", "0.2", ["ffi>=2"]),
        Installed("ffi", "1"),
    )
    index.wheel("ffi", "2")
    result = plan("xgrammar", base=base)
    assert locked(result) == {}
    assert "xgrammar needs ffi>=2 but finds 1" in finding(result, "inherited", "ffi").reason
    assert not any(row.action == "overruled" for row in result.findings)


@pytest.mark.parametrize("name", ["vllm", "torchaudio", "amdsmi", "aiter", "rocm-sdk-core"])
@pytest.mark.parametrize("direct", [True, False])
def test_gpu_package_that_the_base_lacks_is_refused(plan, index, name, direct):
    index.wheel(name, "1.0")
    index.wheel("a", "1.0", [name])
    message = refusal(plan, name if direct else "a")
    assert (f"app -> {name}" if direct else f"app -> a 1.0 -> {name}") in message
    assert all(way in message for way in ("base that has it", "component", f'drop = ["{name}"]'))
    assert name == "rocm-sdk-core" or not index.downloads(name)
    assert name not in locked(plan(name if direct else "a", recipe={"drop": [name]}))


def test_cuda_only_name_is_dropped_when_direct_and_refused_when_not(plan, index):
    for name in ("cupy-cuda12x", "nvidia-ml-py"):
        index.wheel(name, "1.0")
    result = plan("cupy-cuda12x", "nvidia-ml-py")
    assert locked(result) == {"nvidia-ml-py": "1.0"}
    assert all(
        words in finding(result, "dropped", "cupy-cuda12x").reason
        for words in ("import cupy", "cupy-rocm-7-0")
    )
    index.wheel("a", "1.0", ["b"])
    index.wheel("b", "1.0", ["cupy-cuda12x"])
    assert "app -> a 1.0 -> b 1.0 -> cupy-cuda12x" in refusal(plan, "a")


def test_pin_that_the_bases_python_rules_out_names_the_add_line(plan, index):
    index.wheel("networkx", "3.4.2", python=">=3.10")
    index.wheel("networkx", "3.6.1", python=">=3.11")
    base = modelled(python="3.10.12")
    message = refusal(plan, "networkx==3.6.1", base=base)
    assert all(
        words in message
        for words in ("networkx==3.6.1", "Python 3.10.12", 'add = ["networkx==3.4.2"]')
    )
    mended = plan("networkx==3.6.1", base=base, recipe={"add": ["networkx==3.4.2"]})
    assert locked(mended) == {"networkx": "3.4.2"}
    assert 'dependencies = ["networkx==3.4.2"]' in mended.needs.pruned["pyproject.toml"].text


def test_arch_is_refused_only_on_evidence(plan):
    assert "built for gfx942, gfx950" in refusal(plan, arch="gfx90a")
    unreadable = modelled(Installed("torch", "2.10.0", rocm=True, targets=None))
    assert plan(base=unreadable, arch="gfx90a").arch == "gfx90a"
    one_arch_engine = modelled(
        Installed("sglang-kernel", "0.4", kind="egg", rocm=True, targets=["gfx942"])
    )
    assert "sglang-kernel is built for gfx942" in refusal(plan, base=one_arch_engine, arch="gfx950")


def test_lowering_numpy_shows_the_cause_and_what_it_breaks(plan, index):
    index.wheel("megatron", "1.0", ["numpy<2"])
    index.wheel("numpy", "1.26.4")
    base = modelled(NUMPY, Installed("numba", "0.65", ["numpy>=2"]))
    result = plan("megatron", base=base)
    row = finding(result, "changed", "numpy")
    assert (row.subject, row.reason) == (
        "numpy 2.2.6 -> 1.26.4",
        "megatron needs numpy<2; this breaks numba",
    )
    assert row.warning
    assert ("numba", "numpy") in result.lock.resolution.declared_breaks
    assert "numpy" in refusal(plan, "megatron", base=base, recipe={"keep": ["numpy"]})
    assert locked(
        plan("megatron", base=base, recipe={"keep": ["numpy"], "no-deps": ["megatron"]})
    ) == {"megatron": "1.0"}


def test_base_metadata_goes_before_the_indexes(plan, index):
    index.wheel("sympy", "1.14.0", ["mpmath<1.4"], tag="cp312-cp312-manylinux_2_28_x86_64")
    index.wheel("sympy", "1.15.0")
    index.wheel("mpmath", "1.3.0")
    base = modelled(Installed("sympy", "1.14.0", ["mpmath"]), Installed("mpmath", "1.4.1"))
    assert locked(plan("sympy", base=base)) == {}


def test_unprotected_pre_release_of_the_base_stays(plan, index):
    index.wheel("safetensors", "0.7.0")
    index.wheel("a", "1.0", ["safetensors>=0.4"])
    assert locked(plan("a", base=modelled(Installed("safetensors", "0.8.0rc0")))) == {"a": "1.0"}


def test_protected_requirements_hold_unless_the_project_pins_that_package(plan, index):
    index.wheel("transformers", "5.8.1")
    index.wheel("openai", "3.0")
    index.wheel("agents", "0.4", ["openai"])
    index.wheel("agents", "0.28", ["openai>=3"])
    result = plan("transformers==5.8.1", "agents", base=modelled(*SERVING))
    assert locked(result) == {"transformers": "5.8.1", "agents": "0.4"}
    assert (
        finding(result, "overruled", "transformers").reason == "sglang asks for it, and gets 5.8.1"
    )
    assert (
        finding(result, "held-back", "agents").reason
        == "0.28 needs openai>=3, and sglang keeps it at 2.6.1"
    )


def test_loose_range_of_the_project_does_not_free_a_protected_pin(plan, index):
    index.wheel("openai", "3.0")
    index.wheel("agents", "0.4", ["openai"])
    index.wheel("agents", "0.28", ["openai>=3"])
    assert locked(plan("openai>=2", "agents", base=modelled(*SERVING))) == {"agents": "0.4"}


def test_add_does_not_blind_the_resolver_to_third_parties(plan, index):
    index.wheel("numpy", "1.26.4")
    index.wheel("scipy", "1.15", ["numpy>=1.23"])
    base = modelled(
        NUMPY,
        Installed("scipy", "1.18", ["numpy>=2"]),
        Installed("vllm", "0.23", ["numpy>=2", "scipy"]),
    )
    result = plan(base=base, recipe={"add": ["numpy<2"]})
    assert locked(result) == {"numpy": "1.26.4", "scipy": "1.15"}
    assert finding(result, "changed", "scipy").reason == "1.18 needs numpy>=2"


def test_override_prints_each_requirement_that_it_overrules(plan, index):
    index.wheel("a", "1.0", ["kernels>=0.19"])
    index.wheel("b", "1.0", ["kernels"])
    index.wheel("kernels", "0.14")
    result = plan("a", "b", recipe={"override": ["kernels<0.15"]})
    assert locked(result)["kernels"] == "0.14"
    row = finding(result, "overruled", "kernels")
    assert (row.subject, row.reason) == ("kernels>=0.19", "a asks for it, and gets 0.14")


def test_recipe_cannot_move_a_protected_package(plan, index):
    index.wheel("torch", "2.14.0")
    for key in ("add", "override", "no-deps"):
        assert "which is protected" in refusal(plan, recipe={key: ["torch==2.14.0"]})


def test_wheels_are_chosen_for_the_bases_glibc(plan, index):
    index.wheel("a", "1.0", tag="py3-none-manylinux_2_28_x86_64")
    index.wheel("a", "2.0", tag="py3-none-manylinux_2_39_x86_64")
    assert locked(plan("a", base=modelled(glibc="2.35"))) == {"a": "1.0"}
    assert locked(plan("a", base=modelled(glibc="2.43"))) == {"a": "2.0"}


def test_exclude_newer_includes_its_own_day(plan, index):
    for version, date in (("1.0", "2026-07-21"), ("2.0", "2026-07-22"), ("3.0", "2026-07-23")):
        index.wheel("a", version, date=date)
    dated = {"exclude-newer": datetime.date(2026, 7, 22)}
    assert locked(plan("a", recipe=dated)) == {"a": "2.0"}


def test_index_without_upload_times_offers_the_ways_out(plan, index):
    index.wheel("a", "1.0")
    index.upload_times = False
    message = refusal(plan, "a", recipe={"exclude-newer": datetime.date(2026, 7, 22)})
    assert all(
        words in message for words in ("no upload times", "undated-indexes", "--no-exclude-newer")
    )


def test_index_that_is_down_is_network_trouble(plan, index, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    index.close()
    with pytest.raises(ServiceError, match="cannot be reached"):
        plan("a")


def test_sdist_that_builds_with_torch_never_fetches_it(plan, index):
    index.wheel("torch", "2.11.0")
    index.wheel("einops", "1.0")
    index.wheel("helper", "1.0", ["torch==2.11.0"])
    index.sdist(
        "conv", "1.0", ["einops", "torch"], build_requires=["torch==2.11.0", "helper"], dynamic=True
    )
    result = plan(files=project_files("app", ["conv"], build_requires=["torch==2.11.0"]))
    assert locked(result) == {"conv": "1.0", "einops": "1.0"}
    assert [package.name for package in result.lock.builds["conv"].packages] == [
        "helper",
        "tiny-backend",
    ]
    assert [package.name for package in result.lock.builds["app"].packages] == ["tiny-backend"]
    assert not index.downloads("torch")


def test_backend_that_fails_shows_its_output_and_the_ways_out(plan, index):
    index.sdist("conv", dynamic=True, on_build="raise SystemExit('CUDA_HOME is not set')")
    with pytest.raises(BuildError, match="CUDA_HOME is not set") as caught:
        plan("conv")
    assert "build-env" in caught.value.hint


def test_lock_has_hashes_and_no_address_and_needs_no_index(plan, index):
    index.wheel("a", "1.0")
    first = plan("a")
    assert "127.0.0.1" not in first.lock.dumps()
    assert len(first.lock.resolution.packages[0].hashes[0]) == 64
    index.requests.clear()
    assert plan("a", previous=first.lock, frozen=True).lock == first.lock
    assert index.requests == []


@pytest.mark.parametrize(
    "change",
    [
        {"recipe": {"add": ["b"]}},
        {"recipe": {"drop": ["b"]}},
        {"base": modelled(NUMPY)},
        {"base": modelled(python="3.11.1")},
    ],
)
def test_locked_refuses_a_stale_lock(plan, index, change):
    index.wheel("a", "1.0")
    index.wheel("b", "1.0")
    assert "out of date" in refusal(plan, "a", previous=plan("a").lock, frozen=True, **change)


def test_adding_a_dependency_moves_no_other(plan, index):
    index.wheel("a", "1.0", ["fsspec>=2"])
    index.wheel("fsspec", "2.0")
    base = modelled(Installed("fsspec", "1.0"))
    first = plan("a", base=base)
    for name in ("a", "b", "fsspec"):
        index.wheel(name, "3.0")
    second = plan("a", "b", base=base, previous=first.lock)
    assert locked(second) == {"a": "1.0", "b": "3.0", "fsspec": "2.0"}
    assert not any(row.action == "held-back" for row in second.findings)
    assert locked(plan("b", base=base, previous=second.lock)) == {"b": "3.0"}


def test_ordinary_package_of_the_base_moves_rather_than_cost_years_of_another(plan, index):
    index.wheel("datasets", "1.2")
    index.wheel("datasets", "5.0", ["fsspec<=6"])
    index.wheel("fsspec", "6")
    index.wheel("trainer", "1.0", ["datasets"])
    base = modelled(Installed("fsspec", "9"), Installed("torch", "2.10.0", ["fsspec"], rocm=True))
    result = plan("fsspec", "trainer", base=base)
    assert locked(result) == {"trainer": "1.0", "datasets": "5.0", "fsspec": "6"}
    assert finding(result, "changed", "fsspec").reason == "datasets needs fsspec<=6"
