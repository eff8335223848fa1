"""The ssh and Slurm launchers against real daemons, which run in a network namespace that has only loopback.

They need root, and Debian's openssh-server, slurm-wlm, munge and iproute2.
"""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess

import pytest
from launching import AWKWARD, SFT_ALONE, Started, checkpoints, flags, script, wait_until
from running import environment, metrics

pytestmark = pytest.mark.soak

PASSED_ON = ("JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/linear
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=120
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""


class Network(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.variables, self._prefix = folder, {}, []

    def open(self):
        # Slurm resolves no IPv4 address on a machine whose only one is 127.0.0.1.
        setup = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec sleep infinity"
        holder = self.start("unshare", "--net", "sh", "-c", setup)
        holder.until("ready")
        self._prefix = ["nsenter", f"--net=/proc/{holder.process.pid}/ns/net"]

    def start(self, *command, **variables):
        return self.enter_context(Started([*self._prefix, *command], self.folder, **self.variables | variables))

    def ask(self, *command):
        variables = environment(**self.variables)
        return subprocess.check_output([*self._prefix, *command], cwd=self.folder, env=variables, text=True).strip()


@pytest.fixture
def network(tmp_path):
    assert os.geteuid() == 0 and shutil.which("sshd") and shutil.which("slurmd"), __doc__
    with Network(tmp_path) as network:
        network.open()
        yield network


def training(steps):
    return ["--config=smoke", *flags(SFT_ALONE | {"sft.steps": steps, "env.system_prompt": AWKWARD})]


def system_prompt(workdir):
    return json.loads((workdir / "config.json").read_text())["env"]["system_prompt"]


def test_two_hosts_over_ssh_stop_with_their_launcher_and_resume(network, tmp_path):
    for name in ("host_key", "user_key"):
        network.ask("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name)
    (tmp_path / "known").write_text("* " + (tmp_path / "host_key.pub").read_text())
    (tmp_path / "hosts").write_text("127.0.0.1\n127.0.0.2\n")
    os.makedirs("/run/sshd", exist_ok=True)  # sshd insists on it
    options = ["ListenAddress=127.0.0.1", "ListenAddress=127.0.0.2", "PidFile=none", "StrictModes=no", "UsePAM=yes"]
    options += [f"HostKey={tmp_path}/host_key", f"AuthorizedKeysFile={tmp_path}/user_key.pub"]
    sshd = network.start(shutil.which("sshd"), "-D", "-e", "-f", os.devnull, *(f"-o{option}" for option in options))
    sshd.until("listening on 127.0.0.1")
    ssh = "ssh -F none -i user_key -o IdentitiesOnly=yes -o IdentityAgent=none -o UserKnownHostsFile=known"
    launcher = [*script("ssh"), "--hosts=hosts", f"--ssh={ssh}", *(f"--env={name}" for name in PASSED_ON)]
    workdir = tmp_path / "a 'run'"

    run = network.start(*launcher, "--env=MTGRPO_TEST_RUN", *training(10_000), OUTPUT_DIR=workdir.name)
    run.until("sft 2:")
    assert run.host(1).environ()["SSH_CONNECTION"].split()[2] == "127.0.0.2"
    run.process.kill()
    wait_until(lambda: not run.processes(), 120)
    (saved,) = checkpoints(workdir)

    run = network.start(*launcher, "--env=MTGRPO_TEST_RUN", *training(saved + 1), OUTPUT_DIR=workdir.name)
    assert f"[0 127.0.0.1] Going on after SFT step {saved}" in run.finish(0)
    assert (workdir / "export" / "model.safetensors").is_file() and system_prompt(workdir) == AWKWARD


@pytest.fixture
def slurm(network, tmp_path):
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=tmp_path))
    network.variables["SLURM_CONF"] = str(tmp_path / "slurm.conf")
    network.ask("mungekey", "--create", "--keyfile=munge.key")
    files = [
        f"--{name}={tmp_path}/munge.{name.split('-')[0]}" for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    network.start("munged", "--foreground", "--force", *files)
    wait_until((tmp_path / "munge.socket").exists, 30)
    daemons = [network.start("slurmctld", "-D"), *(network.start("slurmd", "-D", "-N", n) for n in ("one", "two"))]
    daemons[0].until("Running as primary controller")
    wait_until(lambda: network.ask("sinfo", "-hp", "low", "-o", "%T %D") == "idle 2", 60, lambda: daemons[1].output)
    yield network
    network.ask("scancel", "--user=root")  # a job's slurmstepd would outlive the daemons
    wait_until(lambda: not network.ask("squeue", "-h"), 200)


def test_a_slurm_job_saves_and_is_requeued_at_its_time_limit_and_on_pre_emption(slurm, tmp_path):
    options = f"--sbatch=--parsable --time=60 --output={shlex.quote('job log')}"
    submitted = slurm.start(*script("slurm"), "--nodes=2", options, *training(10_000), OUTPUT_DIR="run")
    assert submitted.process.wait() == 0, submitted.output
    job, workdir, path = submitted.output.split()[-1], tmp_path / "run", tmp_path / "job log"

    def log():
        return path.read_text() if path.exists() else ""

    def state():
        return slurm.ask("squeue", "--states=all", "-hj", job, "-o", "%T")

    def trains_past(step):
        wait_until(lambda: f"sft {step + 1}:" in log() or state() == "FAILED", 600, log)
        assert state() == "RUNNING", log()

    def saves_and_becomes(wanted):
        wait_until(lambda: state() == wanted, 200, log)
        assert checkpoints(workdir)[-1:] == [metrics(workdir, "sft")[-1]["step"]], log()
        return checkpoints(workdir)[-1]

    trains_past(0)
    slurm.ask("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # which is within the warning's 300 seconds
    first = saves_and_becomes("PENDING")
    slurm.ask("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    trains_past(first)
    slurm.ask("sbatch", "--partition=high", "--nodes=2", "--output=/dev/null", "--wrap=true")
    second = saves_and_becomes("PENDING")
    trains_past(second)
    slurm.ask("scancel", job)
    last = saves_and_becomes("CANCELLED")

    assert all(f"Going on after SFT step {step}." in log() for step in (first, second)) and "Traceback" not in log()
    assert [line["step"] for line in metrics(workdir, "sft")] == list(range(1, last + 1))
    assert system_prompt(workdir) == AWKWARD
    wait_until(lambda: not submitted.processes(), 20)
