"""flash-attn's main branch, whose Triton kernels live in aiter. Both are their real Python."""

import shutil

import pytest

from rocmimg.progress import Progress
from rocmimg.sources.git import Remote
from tests.stacks.substitutes import is_reachable
from tests.standin.images import tag
from tests.support.containers import derive, only, rocmimg, verify
from tests.support.packages import metadata

SITE = "/opt/venv/lib/python3.12/site-packages"
KERNELS = f"{SITE}/aiter/ops/triton/_triton_kernels/flash_attn_triton_amd"
PROOFS = ["flash-attn", "flash-attn-compile", "flash-attn-varlen"]
#: aiter's commit is the one that flash-attn's has as its submodule.
SOURCES = {
    "flash_attn": ("Dao-AILab/flash-attention", "0251105a2fb19d2957484b7f023cd8c115286ced"),
    "aiter": ("ROCm/aiter", "9bab8388c35936814a659b4ebd245c491e1b940a"),
}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    files = {}
    for module, (repository, commit) in SOURCES.items():
        url = f"https://github.com/{repository}"
        if not is_reachable(url):
            pytest.skip(f"cannot reach {url}")
        folder = tmp_path_factory.mktemp(module)
        Remote(url, Progress()).check_out(commit, False, folder)
        paths = [path.relative_to(folder) for path in folder.glob(f"{module}/**/*.py")]
        files |= {f"site/{path}": (folder / path).read_bytes() for path in paths}
        info = f"site/{module}-2.8.4.dist-info"
        files[f"{info}/METADATA"] = metadata(module, "2.8.4")
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in paths)
        shutil.rmtree(folder)
    return derive(tag("wheels"), f"COPY site {SITE}", files=files)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_every_proof_passes(image, arch):
    checks = rocmimg("verify", image, f"--arch={arch}", "--json", *only(*PROOFS)).checks
    assert [checks[name]["status"] for name in PROOFS] == ["passed"] * 3, checks


@pytest.mark.parametrize(
    ("check", "damage", "words"),
    [
        ("flash-attn", f"rm -r {KERNELS}", "which is not installed"),
        ("flash-attn-compile", f"sed -i s/tl.dot/tl.no_such/ {KERNELS}/bwd.py", "do not compile"),
        (
            "flash-attn-varlen",
            f"sed -i 's/tl.load(cu_seqlens_k + off_z)/0/' {KERNELS}/fwd_prefill.py",
            "packed sequences",
        ),
    ],
)
def test_broken_kernels_fail(image, check, damage, words):
    status, detail = verify(derive(image, f"RUN {damage}"), check)
    assert (status, words in detail) == ("failed", True), detail
