"""SkyRL from the index's sdist, which needs no git host. tests/stacks builds every recipe from its own source."""

from tests.standin.images import tag
from tests.support.containers import STACK_CHECKS, inspect, new_tag, python, rocmimg, shell
from tests.support.stacks import skyrl_from_its_sdist

# Starts the server as upstream's launcher does, and has it work out and run the command for its engine.
TINKER_LAUNCH = """
mkdir -p /tmp/hook; cat > /tmp/hook/launch.py <<'END'
import subprocess, sys, psutil
from skyrl.tinker import api
from skyrl.tinker.config import EngineConfig
parent = psutil.Process().parent().cmdline()
parent[parent.index("launch")] = "skyrl.tinker.api"
command = api._build_uv_run_cmd_engine(parent, EngineConfig(base_model="none", backend="fsdp"))
subprocess.run([*command[: command.index("-m")], "python", "-c", "import torch; print(torch.version.hip)"], check=True)
END
PYTHONPATH=/tmp/hook uv run --active --no-sync --extra tinker --extra fsdp -m launch
"""


def build(recipe, base, *flags):
    skips = [f"--skip-check={check}" for check in STACK_CHECKS]
    options = ["--arch=gfx942", f"--base={tag(base)}", "--network=host", "--json", *skips, *flags]
    return rocmimg("build", recipe, "-t", image := new_tag(), *options).checks, image


def test_skyrl(tmp_path):
    checks, image = build(skyrl_from_its_sdist(tmp_path, reset=["apt"]), "vllm")
    assert checks["imports"]["detail"].startswith(
        "skyrl.tinker.api, skyrl.train.trainer:RayPPOTrainer"
    )
    assert not inspect(image)["Config"]["Entrypoint"]
    assert python(image, "import skyrl_gym; print(skyrl_gym.__file__)").startswith(
        "/workspace/skyrl/skyrl-gym/"
    )
    assert shell(image, TINKER_LAUNCH).splitlines()[-1] == "7.2.53211"
