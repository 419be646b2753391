"""Each check on an image that was broken on purpose, and all of them on the untouched stand-ins."""

import json

import pytest

from rocmimg.probe.checks.catalogue import CHECKS
from tests.standin.images import NAMES, tag
from tests.support.binaries import bundle, elf
from tests.support.containers import derive, inspect, only, rocmimg, shell, verify
from tests.support.packages import wheel

SITE = "/opt/venv/lib/python3.12/site-packages"
KERNELS = f"{SITE}/flash_attn/flash_attn_triton_amd"
SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
UNSEALED_PIP = "PIP_CONFIG_FILE=/dev/null pip install -q --no-compile --no-cache-dir --no-deps"
SAME_SIZE_AND_MTIME = f"cd {SITE}/torch; cp -p hub.py /tmp; sed -i s/import/IMPORT/ hub.py; touch -r /tmp/hub.py hub.py"
ONE_SEQUENCE = (
    "_right = flash_attn_varlen_func\n"
    "def flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k, **options):\n"
    "    return _right(q, k, v, cu_q[[0, -1]], cu_k[[0, -1]], len(q), len(k), **options)\n"
)
HOOKED_EDITABLE = (
    "import sys, types; from importlib.machinery import PathFinder as P; sys.meta_path.append(types.SimpleNamespace("
    "find_spec=lambda name, *_, P=P: P.find_spec(name, ['/src']) if name == 'engine' else None))\n"
)
FILES = {
    "leak.py": ONE_SEQUENCE,
    "hook.pth": HOOKED_EDITABLE,
    "gfx90a.so": elf({".hip_fatbin": bundle("gfx90a")}),
    **dict(
        [
            wheel("needy", "1.0", ["absent"]),
            wheel("sglang-kernel", "0.4.2.post1", files={"sgl_kernel/__init__.py": ""}),
        ]
    ),
}
SHADOW = [
    f"RUN cp /ctx/hook.pth {SITE}; mkdir -p /src/engine /srv/job/engine; touch /src/engine/__init__.py",
    "WORKDIR /srv/job",
]
ABORTING = ["--import=aiter", "--import=json"]

# The check, the image to start from, what breaks it, what the failure must say, and more flags.
BROKEN = [
    (
        "torch-hip",
        "wheels",
        [f"RUN sed -i 's/^hip = .*/hip = None/' {SITE}/torch/version.py"],
        "version.hip is not set",
        [],
    ),
    (
        "torch-hip",
        "wheels",
        [f"RUN rm {SITE}/torch/lib/libtorch_hip.so"],
        "no library of it uses ROCm",
        [],
    ),
    (
        "protected-files",
        "trl",
        [f"RUN {SAME_SIZE_AND_MTIME}"],
        "torch 2.13.0+rocm7.2: 1 changed",
        [],
    ),
    ("protected-files", "trl", [f"RUN touch {KERNELS}/extra.py"], "flash-attn 2.8.3: 1 added", []),
    (
        "protected-files",
        "wheels",
        ["RUN pip uninstall -qy torchvision"],
        "was uninstalled",
        ["--base", tag("wheels")],
    ),
    (
        "protected-files",
        "sglang",
        ["RUN echo >> /sgl-workspace/mori/python/mori/__init__.py"],
        "amd-mori 1.1.1: 1 changed",
        ["--base", tag("sglang")],
    ),
    (
        "protected-files",
        "sglang",
        ["RUN python -m zipfile -e /ctx/sglang_kernel*.whl /opt/venv/lib/python3.10/site-packages"],
        "sglang-kernel 0.4.2.post1 was replaced",
        ["--base", tag("sglang")],
    ),
    ("cuda-packages", "wheels", [f"RUN {UNSEALED_PIP} torchaudio"], "CUDA-only: torchaudio", []),
    ("gfx-code", "sglang", [], "sglang-kernel 0.4.2.post1 has gfx942", ["--arch=gfx950"]),
    ("gfx-code", "pytorch", [], "has gfx942, gfx950", ["--arch=gfx90a"]),
    ("triton-compile", "wheels", [], "unsupported target", ["--arch=gfx906"]),
    (
        "triton-compile",
        "wheels",
        [f"RUN rm -r {SITE}/triton/_C/libtriton*"],
        "triton does not import",
        [],
    ),
    ("triton-host", "wheels", ["RUN rm /usr/bin/gcc"], "no C compiler", []),
    ("triton-host", "wheels", ["RUN rm /opt/python/include/python3.12/Python.h"], "Python.h", []),
    ("flash-attn", "trl", [f"ENV {SWITCH}=1"], f"{SWITCH} is '1'", []),
    ("flash-attn", "trl", [f"ENV {SWITCH}="], f"{SWITCH} is ''", []),
    (
        "flash-attn",
        "vllm",
        ["RUN cp /ctx/gfx90a.so /opt/python/lib/python3.12/site-packages/flash_attn_2_cuda.so"],
        "no code for gfx942",
        [],
    ),
    (
        "flash-attn-compile",
        "trl",
        [f"RUN sed -i s/tl.dot/tl.no_such_dot/ {KERNELS}/bwd*.py"],
        "do not compile for gfx942",
        [],
    ),
    (
        "flash-attn-varlen",
        "trl",
        [f"RUN cat /ctx/leak.py >> {SITE}/flash_attn/flash_attn_interface.py"],
        "attend to each other",
        [],
    ),
    (
        "flash-attn-varlen",
        "trl",
        [f"RUN sed -i 's/tl.load(cu_seqlens_k + off_z)/0/' {KERNELS}/fwd_prefill.py"],
        "packed sequences",
        [],
    ),
    ("lock", "trl", [f"RUN {UNSEALED_PIP} /ctx/needy*.whl"], "needy 1.0 is not in the lock", []),
    (
        "requirements",
        "trl",
        [f"RUN {UNSEALED_PIP} /ctx/needy*.whl"],
        "needy needs absent but finds none",
        [],
    ),
    ("imports", "sglang", [], "aiter: (killed by SIGABRT). Add", ABORTING),
    (
        "imports",
        "wheels",
        SHADOW,
        "empty namespace package at /srv/job/engine",
        ["--import=engine"],
    ),
    ("shadowing", "wheels", SHADOW, "empty namespace package /srv/job/engine, not /src/engine", []),
    (
        "shadowing",
        "wheels",
        ["RUN mkdir /srv/job; touch /srv/job/triton.py", "WORKDIR /srv/job"],
        "not the protected",
        [],
    ),
    ("seal", "trl", ["RUN rm /etc/uv/uv.toml"], "/etc/uv/uv.toml no longer has", []),
    ("seal", "trl", ["ENV PIP_CONSTRAINT=/dev/null"], "PIP_CONSTRAINT is set", []),
]


@pytest.mark.parametrize(
    ("check", "start", "damage", "words", "flags"), BROKEN, ids=[row[0] for row in BROKEN]
)
def test_check_fails_on_a_broken_image(request, check, start, damage, words, flags):
    image = request.getfixturevalue("trl")["image"] if start == "trl" else tag(start)
    status, detail = verify(derive(image, *damage, files=FILES) if damage else image, check, *flags)
    assert (status, words in detail) == ("failed", True), detail


def test_every_check_has_a_broken_image():
    # `ownership` fails in test_trl.py; flash-attn-limits only ever warns.
    covered = {row[0] for row in BROKEN} | {"ownership", "flash-attn-limits"}
    assert covered == {check.id for check in CHECKS if check.phase != "gpu"}


@pytest.mark.parametrize("name", NAMES)
def test_no_check_fails_on_an_untouched_stand_in(name):
    ran = rocmimg("verify", tag(name), "--arch=gfx942", "--base", tag(name), "--json")
    unpassed = {
        check: result["status"]
        for check, result in ran.checks.items()
        if result["status"] != "passed"
    }
    assert unpassed == dict.fromkeys(
        ["lock", "seal", *["flash-attn"] * (name != "vllm")], "not-checked"
    )
    assert "stand-in" in ran.json["notice"]


def test_without_a_base_nothing_is_claimed():
    assert verify(tag("sglang"), "protected-files")[0] == "not-checked"
    assert verify(tag("sglang"), "requirements")[0] == "warning"
    assert verify(tag("sglang"), "requirements", "--base", tag("sglang")) == (
        "passed",
        "no new break (1 inherited, 0 declared)",
    )


def test_dual_builds_and_nvidia_ml_py_are_not_cuda_only():
    image = derive(
        tag("wheels"), f"RUN {UNSEALED_PIP} bitsandbytes nvidia-ml-py torch-c-dlpack-ext"
    )
    assert verify(image, "cuda-packages", "--base", tag("wheels")) == (
        "passed",
        "none of 2 added packages is CUDA-only",
    )


def test_limits_of_our_own_method_never_fail_an_image(trl):
    old_interpreter = derive(trl["image"], f"RUN {UNSEALED_PIP} triton==3.6.0 'numpy==2.4.*'")
    status, detail = verify(old_interpreter, "flash-attn-varlen")
    assert (status, "numpy below 2.4" in detail) == ("not-checked", True)
    other_layout = derive(
        trl["image"],
        f"RUN rm -r {KERNELS}; sed -i /flash_attn_triton_amd/d {SITE}/flash_attn-*/RECORD",
    )
    assert verify(other_layout, "flash-attn")[0] == "not-checked"


def test_two_copies_of_the_hip_runtime_are_a_warning():
    library = "/usr/lib/x86_64-linux-gnu/libamdhip64.so.5"
    files = {
        "one.py": f"import ctypes; ctypes.CDLL('{library}')",
        "two.py": "import ctypes; ctypes.CDLL('/opt/libamdhip64-1a2b.so')",
    }
    image = derive(
        tag("wheels"),
        f"RUN cp /ctx/*.py {SITE}; cp {library} /opt/libamdhip64-1a2b.so",
        files=files,
    )
    status, detail = verify(image, "hip-runtime", "--import=one", "--import=two")
    assert (status, f"/opt/libamdhip64-1a2b.so and {library}" in detail) == ("warning", True)
    assert verify(image, "hip-runtime", "--import=one")[0] == "passed"


def test_gpu_checks_without_a_gpu_are_an_error(trl):
    assert "AMD GPU(s) are needed" in rocmimg("verify", trl["image"], "--gpu", status=2).err
    report = json.loads(
        shell(trl["image"], f"rocmimg-check --gpu --json {' '.join(only())}", status=1)
    )
    statuses = {
        check["id"]: check["status"] for check in report["checks"] if check["id"].startswith("gpu-")
    }
    assert (statuses.pop("gpu-devices"), set(statuses.values())) == ("failed", {"not-checked"})


def test_all_reduce_body_runs_across_two_cpu_processes(trl):
    code = "from rocmimg_probe.checks.gpu import reduce_across; reduce_across(2, 'gloo'); print('summed')"
    assert shell(
        trl["image"], f'GLOO_SOCKET_IFNAME=lo PYTHONPATH=/opt/rocmimg/probe python -c "{code}"'
    ).endswith("summed")


def test_skips_and_gpu_imports_are_recorded_in_the_image(app):
    project = app(
        base="sglang",
        recipe={"imports": ["sglang", "sgl_kernel", "mori"], "gpu-imports": ["aiter"]},
    )
    checks = project.build("--skip-check=shadowing").checks
    assert [checks[name]["status"] for name in ("imports", "gpu-imports", "shadowing")] == [
        "passed",
        "not-checked",
        "not-checked",
    ]
    labels = inspect(project.tag)["Config"]["Labels"]
    assert {"gpu-imports", "shadowing"} <= set(labels["io.rocmimg.not-checked"].split(","))
    assert "shadowing" in labels["io.rocmimg.skipped"]
    assert "check shadowing [not-checked] skipped by --skip-check" in shell(
        project.tag, "rocmimg-check"
    )


def test_added_cuda_package_fails_the_build_unless_the_recipe_allows_it(app, index):
    index.wheel("saver", "1.0", files={"saver/hook.so": elf(needed=["libcudart.so.12"])})
    assert "saver 1.0 (" in app("saver").build(status=1).checks["cuda-packages"]["detail"]
    allowed = (
        app("saver", recipe={"allow-cuda": {"saver": "never called"}})
        .build()
        .checks["cuda-packages"]
    )
    assert (allowed["status"], "never called" in allowed["detail"]) == ("warning", True)
