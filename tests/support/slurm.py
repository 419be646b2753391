"""Two real Slurm nodes on this machine, in a network namespace that has only loopback."""

import contextlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.containers import execute
from tests.support.daemons import running, wait_until
from tests.support.system import SUDO

PACKAGES = ("slurmctld", "slurmd", "slurm-client", "munge", "iproute2")
GPUS_ON_A_NODE = 4
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
# On a busy machine a save, and then Podman's clean-up, can take more than five seconds.
KillWait=15
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.2 Port=16821 CPUs=4 Gres=gpu:{gpus}
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.3 Port=16822 CPUs=4 Gres=gpu:{gpus}
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


@dataclass
class Job:
    cluster: "Cluster"
    id: str
    log: Path

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def is_over(self):
        return not self.cluster.call("squeue", "--noheader", f"--jobs={self.id}").out

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.is_over(), f"the job prints {text}")
        assert text in self.output

    def status(self):
        """Wait for the job's end, and return what Slurm recorded, as a shell would give it."""
        wait_until(self.is_over, "the job ends")
        shown = self.cluster.call("scontrol", "show", "job", self.id).out
        code, signal = map(int, re.search(r" ExitCode=(\d+):(\d+)", shown).groups())
        return 128 + signal if signal else code

    def processes(self):
        """The commands of all processes that have this job's id, in a container or outside."""
        found = []
        mark = f"SLURM_JOB_ID={self.id}".encode()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it has just ended
                same_network = os.readlink(process / "ns/net") == self.cluster.network
                if same_network and mark in (process / "environ").read_bytes().split(b"\0"):
                    found.append((process / "cmdline").read_text().replace("\0", " ")[:200])
        return found


@dataclass
class Cluster:
    folder: Path
    #: The process that holds the namespace.
    holder: int

    @property
    def network(self):
        return os.readlink(f"/proc/{self.holder}/ns/net")

    def inside(self, *command, **variables):
        variables = {
            "SLURM_CONF": self.folder / "slurm.conf",
            "PATH": os.environ["PATH"],
        } | variables
        pairs = [f"{name}={value}" for name, value in variables.items()]
        return [*SUDO, "nsenter", f"--target={self.holder}", "--net", "env", *pairs, *command]

    def call(self, *command, status=0, **variables):
        return execute(*self.inside(*command, **variables), status=status)

    def submit(self, script, *flags, arguments=(), **variables):
        log = script.with_suffix(".log")
        flags = ["--parsable", f"--chdir={script.parent}", f"--output={log}", *flags]
        ran = self.call("sbatch", *flags, script, *arguments, **variables)
        return Job(self, ran.out.strip(), log)


def _write_settings(folder):
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, gpus=GPUS_ON_A_NODE))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS_ON_A_NODE - 1}]\n")
    for index in range(GPUS_ON_A_NODE):  # Slurm wants devices, and never opens them
        execute(*SUDO, "mknod", folder / f"gpu{index}", "c", 1, 3)
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)


@contextlib.contextmanager
def two_nodes():
    """Yield the cluster once both nodes are idle. Its jobs are cancelled afterwards."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rocmimg-slurm-")))
        folder.chmod(0o755)
        _write_settings(folder)
        # Without a second address, getaddrinfo takes the machine to have no IPv4.
        hold = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
        hold += f" && echo $$ > {folder}/holder && exec sleep infinity"
        stack.enter_context(running([*SUDO, "unshare", "--net", "sh", "-c", hold], folder / "log"))
        holder = folder / "holder"
        wait_until(lambda: holder.exists() and holder.read_text(), "there is a namespace", 10)
        cluster = Cluster(folder, int(holder.read_text()))

        munged = ["munged", "--foreground", "--force"]
        munged += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged.append(f"--socket={folder}/munge.socket")
        stack.enter_context(running(cluster.inside(*munged), folder / "munge.log"))
        wait_until((folder / "munge.socket").exists, "munge listens", 10)
        stack.enter_context(running(cluster.inside("slurmctld", "-D"), folder / "controller.log"))
        for node in ("n1", "n2"):
            daemon = cluster.inside("slurmd", "-D", "-N", node)
            stack.enter_context(running(daemon, folder / f"{node}.log"))

        def is_idle():
            return cluster.call("sinfo", "-h", "-o%D %t", status=None).out == "2 idle\n"

        wait_until(is_idle, "both nodes are idle", 30)
        stack.callback(wait_until, is_idle, "every job has ended", 60)
        stack.callback(cluster.call, "scancel", "--partition=all")
        yield cluster
