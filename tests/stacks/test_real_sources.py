"""Each built-in recipe from its own git commit, on a stand-in with real vLLM or SGLang Python."""

import re
import shlex
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from rocmimg.probe.shared.masks import HIP, ROCR
from rocmimg.recipe.load import load_target
from tests.stacks.substitutes import HOLLOW, substituted
from tests.standin import rocm
from tests.support.containers import (
    docker,
    execute,
    inspect,
    new_tag,
    python,
    rocmimg,
    shell,
    unpassed,
)
from tests.support.in_place import programs_started, seen_by_hip
from tests.support.packages import write_files
from tests.support.system import HOME


def stand_in_for(recipe):
    return rocm.ensure(recipe.base)


def archs_of(stack):
    """One arch for each of its real bases."""
    target = load_target(stack)
    by_base = {target.for_arch(arch).base: arch for arch in sorted(target.archs, reverse=True)}
    return sorted(by_base.values())


def pytest_generate_tests(metafunc):
    if metafunc.cls:
        metafunc.parametrize("built", archs_of(metafunc.cls.stack), indirect=True)


def build(stack, arch, folder, *flags, status=0, **changes):
    """Build a stack with these changes to its recipe."""
    recipe = load_target(stack).for_arch(arch)
    target, replaced, unreachable = substituted(recipe, folder, changes)
    if unreachable:
        pytest.skip(f"cannot reach {', '.join(unreachable)}")
    print(f"{stack}: substituted {', '.join(replaced) or 'nothing'}")
    flags += (f"--arch={arch}", f"--base={stand_in_for(recipe)}", "--network=host", "--json")
    checks = rocmimg("build", target, *flags, status=status).checks
    for name in unpassed(checks.values()):
        print(f"{stack}, {arch}, {name} [{checks[name]['status']}]: {checks[name]['detail']}")
    return checks, recipe


@pytest.fixture(scope="class")
def built(request, tmp_path_factory):
    """The image of the class's stack. It is removed before the next build."""
    stack = request.cls.stack
    tag = new_tag()
    checks, recipe = build(stack, request.param, tmp_path_factory.mktemp(stack), "-t", tag)
    yield SimpleNamespace(tag=tag, checks=checks, recipe=recipe)
    docker("rmi", tag)
    if str(HOME) in docker("info"):  # the private engine, whose cache nobody else wants
        docker("builder", "prune", "--force")


def origin_of(module, image, *flags, first=""):
    return python(
        image, f"{first}\nimport {module} as it; print(it.__file__)", *flags
    ).splitlines()[-1]


def run_smoke(image, *flags):
    """`run --smoke`, with no GPU and no network."""
    printed = rocmimg(
        "run", image, "--smoke", "--print", "--gpus=none", "--network=none", *flags
    ).out
    # AstraFlow's launcher clears /dev/shm, which must not be this machine's.
    command = [word.replace("--ipc=host", "--shm-size=1g") for word in shlex.split(printed)]
    return execute(*command, status=None, input="", timeout=900)


#: The programs that each smoke command starts, with their share of the job's GPUs.
LAUNCHERS = {
    "astraflow": {"astraflow.raas.server": slice(4), "torchrun": slice(4, 8)},
    "miles": {"test_lora": slice(None)},
    "slime": {"async_short": slice(None)},
    "vime": {"async_short": slice(None)},
    "openrlhf": {"openrlhf.cli.train_ppo_ray": slice(None)},
    "skyrl": {"skyrl.tinker.api": slice(None)},
    "trl": {"trl sft": slice(None)},
    "verl": {"verl.trainer.main_ppo": slice(None)},
}


def check_smoke_masks(stack, count, image, folder, *flags):
    """The job has the last GPUs of a node of sixteen, with no device cgroup."""
    gpus = tuple(range(16 - count, 16))
    started = programs_started(folder, image, ",".join(map(str, gpus)), *flags)
    for words, share in LAUNCHERS[stack].items():
        found = [masks for program, masks in started.items() if words in program]
        assert found, (folder / "log").read_text()
        if stack != "trl":  # Ray refuses ROCR's mask alone, and verl refuses it beside HIP's
            assert all(HIP in masks and (ROCR in masks) == (stack != "verl") for masks in found)
        assert [seen_by_hip(masks, tuple(range(16))) for masks in found] == [gpus[share]] * len(
            found
        )


class Stack:
    stack = ""
    #: What must import, beyond the recipe's own `imports`.
    trainers = ()
    #: Python that runs first, where those imports need a GPU.
    first = ""
    #: How its rehearsal ends.
    rehearsal = ("passed", "builds with flash_attention_2")

    def test_builds_from_its_commit_with_every_check(self, built):
        assert (
            inspect(built.tag)["Config"]["Labels"]["org.opencontainers.image.revision"]
            == built.recipe.source.rev
        )
        may_be_unchecked = {"gpu-imports", "kernel-data", "dependency-imports", "rehearsal"}
        may_be_unchecked.add("reached-imports")
        may_be_unchecked.add("flash-attn-accepted")  # TransformerEngine's double states no limit
        unchecked = {
            name for name, check in built.checks.items() if check["status"] == "not-checked"
        }
        assert unchecked <= may_be_unchecked

    def test_what_the_workers_miss_is_said_in_a_few_lines(self, built):
        row = built.checks["reached-imports"]
        assert "does not apply" not in row["detail"]
        assert len(row["detail"]) < 700

    def test_what_the_recipe_itself_adds_imports(self, built):
        detail = built.checks["dependency-imports"]["detail"]
        added = {Requirement(line).name for line in (*built.recipe.add, *built.recipe.no_deps)}
        assert not added & set(re.findall(r"raised in (\S+) ", detail)), detail

    def test_rehearsal_gets_as_far_as_a_cpu_allows(self, built):
        status, words = self.rehearsal
        assert built.checks["rehearsal"]["status"] == status, built.checks["rehearsal"]
        assert words in built.checks["rehearsal"]["detail"]

    def test_trainers_import(self, built):
        for module in self.trainers:
            assert origin_of(module, built.tag, first=self.first).startswith(
                f"/workspace/{self.stack}/"
            )


class StackWithSmoke(Stack):
    def test_smoke_export_gives_each_launcher_its_gpus(self, built, tmp_path):
        flags = ["--format=slurm", "--smoke", "--no-preflight", "--image-file=/job/image.sif"]
        rocmimg("export", built.tag, *flags, "-ePYTHONPATH=/job/observer", f"-o{tmp_path}/job.sh")
        check_smoke_masks(self.stack, built.recipe.smoke.gpus, built.tag, tmp_path)

    def test_smoke_fails_when_nothing_can_train(self, built):
        ran = run_smoke(built.tag, "-e", "HF_HUB_OFFLINE=1")
        assert ran.status not in (0, 125, 126, 127), (
            ran
        )  # the last three would mean that it never started
        assert "ModuleNotFoundError" not in ran.out + ran.err


class TestSkyrl(StackWithSmoke):
    stack = "skyrl"
    trainers = ("skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker",)

    def test_vllm_and_its_api_server_import(self, built):
        assert python(built.tag, "from vllm import LLM; print(LLM.__name__)").endswith("LLM")
        assert origin_of("vllm.entrypoints.openai.api_server", built.tag).endswith("/api_server.py")

    def test_isolated_run_gives_rays_workers_the_images_torch(self, built):
        code = (
            "import ray; ray.init(num_cpus=1, include_dashboard=False); "
            "print(ray.get(ray.remote(lambda: __import__('torch').version.hip).remote()))"
        )
        script = 'echo "$CODE" > /tmp/job.py; uv run --isolated --extra fsdp /tmp/job.py'
        assert "7.2" in shell(built.tag, script, f"--env=CODE={code}", "--shm-size=2g")


class TestVerl(StackWithSmoke):
    stack = "verl"
    trainers = (
        "verl.workers.engine.fsdp.transformer_impl",
        "verl.workers.rollout.vllm_rollout.vllm_async_server",
    )


class TestVime(StackWithSmoke):
    stack = "vime"
    trainers = ("vime.backends.megatron_utils.actor", "train_async")
    rehearsal = ("passed", "finds Megatron and parses")

    def test_launchers_own_path_finds_megatron(self, built):
        origin = origin_of(
            "megatron.training", built.tag, "--env=PYTHONPATH=/workspace/vime:/root/Megatron-LM/"
        )
        assert origin == "/root/Megatron-LM/megatron/training/__init__.py"

    def test_rehearsal_fails_without_the_link_as_in_release_0_1_0(self, built, tmp_path):
        checks, _ = build("vime", "gfx950", tmp_path, status=1, reset=["shell"])
        assert "No module named 'megatron.training'" in checks["rehearsal"]["detail"]


class TestOpenrlhf(StackWithSmoke):
    stack = "openrlhf"
    trainers = ("openrlhf.cli.train_ppo_ray", "openrlhf.trainer.ray.ppo_actor")

    def test_smoke_does_not_wait_for_gpus_that_ray_lacks(self, built):
        ran = run_smoke(built.tag)
        assert ran.status == 1
        assert "Ray sees 0 GPUs" in ran.err

    def test_smoke_command_parses_and_reaches_ray(self, built):
        """Only the trainer passes a runtime_env; the count of GPUs before it does not."""
        code = (
            "import ray, sys; ray.cluster_resources = lambda: {'GPU': 2}; "
            "ray.init = lambda **options: 'runtime_env' in options and sys.exit(42)"
        )
        hook = f"echo {shlex.quote(code)} > /tmp/sitecustomize.py; export PYTHONPATH=/tmp"
        shell(built.tag, f"{hook}\n{built.recipe.smoke.command}", status=42)


class TestSlime(StackWithSmoke):
    stack = "slime"
    trainers = ("slime.backends.megatron_utils.actor", "train_async")
    rehearsal = ("passed", "finds Megatron and parses")
    first = f"{HOLLOW}\nshow_sglang_a_gpu()"


class TestAstraflow(StackWithSmoke):
    stack = "astraflow"
    trainers = (
        "astraflow.train_worker.trainer.ppo_trainer",
        "astraflow.train_worker.engine.fsdp_engine",
    )

    @pytest.mark.parametrize(("last_step", "status"), [(1, 1), (2, 0)])
    def test_smoke_passes_only_on_its_last_step(self, built, tmp_path, last_step, status):
        torchrun = (
            write_files(tmp_path, {"run": f"#!/bin/sh\necho 'Train step {last_step}/2 done.'\n"})
            / "run"
        )
        torchrun.chmod(0o755)
        assert run_smoke(built.tag, f"--volume={torchrun}:/opt/venv/bin/torchrun").status == status

    def test_rehearsal_fails_on_the_source_of_release_0_1_0(self, built, tmp_path):
        released = {
            "source": {"rev": "743258c0ad6ef02f0daa0c5d2a47fd642c33ef8b"},
            "exclude-newer": "2026-07-14",
            "add": ["networkx==3.3"],
        }
        checks, _ = build("astraflow", "gfx942", tmp_path, status=1, **released)
        assert "kernels" in checks["rehearsal"]["detail"]

    def test_trainer_uses_the_flash_attn_that_was_checked(self, built):
        code = (
            "from astraflow.train_worker.api.cli_args import TrainEngineConfig as it; "
            "print(it.attn_impl)"
        )
        assert python(built.tag, code).splitlines()[-1] == "flash_attention_2"
        assert shell(built.tag, "grep -rl kernels-community examples || [ $? = 1 ]") == ""


class TestMiles(StackWithSmoke):
    stack = "miles"
    trainers = ("miles.backends.megatron_utils.actor", "miles.backends.fsdp_utils.actor", "train")
    rehearsal = ("passed", "finds Megatron and parses")
    first = f"{HOLLOW}\nshow_sglang_a_gpu()\nadd_what_only_the_miles_fork_has()"

    def test_its_own_tests_come_before_megatrons(self, built):
        assert origin_of("tests.ci.ci_register", built.tag, "--workdir=/").startswith(
            "/workspace/miles/"
        )


class TestTrl(StackWithSmoke):
    stack = "trl"
    trainers = ("trl.trainer.grpo_trainer", "trl.trainer.sft_trainer")
