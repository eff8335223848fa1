"""The manifests against Kubernetes' schemas, their pods as local processes, and the Dockerfile as far as text shows."""

import contextlib
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml
from launching import AWKWARD, SFT_ALONE, Started, checkpoints, flags, free_port, script
from running import REPOSITORY, environment, metrics

TOKEN = "0123456789abcdef0123456789abcdef"
EVERYTHING = [
    *("--hosts=3", "--gpus=8", "--namespace=ml", "--storage-class=efs", "--node-selector=pool=h100"),
    *("--secret=HF_TOKEN=hub:token", "--env=WANDB_PROJECT=1e5", "--pull-secret=registry", "--service-account=train"),
    "--mirror=s3://bucket/run",
]


def launcher(*arguments, **variables):
    command = [*script("kubernetes"), "--image=acme/mtgrpo:1", "--config=smoke", *arguments]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


def manifests(*arguments, **variables):
    done = launcher(*arguments, **variables)
    assert done.returncode == 0 and TOKEN not in done.stdout + done.stderr, done.stderr
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(done.stdout)}


def pod_of(written):
    return written["Job"]["spec"]["template"]["spec"]


def as_the_kubelet_starts(pod, index):
    """Returns the container's command and variables, with $(NAME) and $$ replaced. Secrets are left out."""
    (container,), variables = pod["containers"], {}

    def expand(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)

    for variable in container["env"]:
        if "value" in variable:
            variables[variable["name"]] = expand(variable["value"])
        elif "batch.kubernetes.io/job-completion-index" in variable["valueFrom"].get("fieldRef", {}).get(
            "fieldPath", ""
        ):
            variables[variable["name"]] = str(index)
    return [expand(word) for word in container["command"]], variables


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--gpus=0", "--mirror=gs://bucket/run"], EVERYTHING])
def test_the_manifests_pass_kubernetes_schemas(arguments):
    import kubernetes_validate

    written = manifests(*arguments)
    for version in ("1.31", kubernetes_validate.latest_version()):
        for manifest in written.values():
            kubernetes_validate.validate(manifest, version, strict=True)
    pod_of(written)["subdomian"] = "a mistake"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(written["Job"], version, strict=True)


def test_several_hosts_find_each_other_and_share_a_claim():
    written = manifests(*EVERYTHING, "--workdir=My_Run", HF_TOKEN=TOKEN, WANDB_API_KEY=TOKEN)
    job, pod, service = written["Job"]["spec"], pod_of(written), written["Service"]
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 3, 3)
    assert service["spec"]["clusterIP"] == "None" and service["metadata"]["name"] == pod["subdomain"]
    labels = job["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] == written["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"] == labels
    assert {manifest["metadata"]["namespace"] for manifest in written.values()} == {"ml"}

    claim = written["PersistentVolumeClaim"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert pod["volumes"][1]["emptyDir"]["medium"] == "Memory" and pod["terminationGracePeriodSeconds"] >= 300

    command, variables = as_the_kubelet_starts(pod, 2)
    assert variables["MTGRPO_COORDINATOR"] == "mtgrpo-my-run-0.mtgrpo-my-run:29400"
    assert (variables["MTGRPO_NUM_PROCESSES"], variables["MTGRPO_PROCESS_ID"]) == ("3", "2")
    assert {"--workdir=/work/My_Run", "--mirror=s3://bucket/run", "--peer=mtgrpo-my-run-2.mtgrpo-my-run"} <= {*command}
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}} in container["env"]


@pytest.mark.parametrize(
    ("arguments", "new_claim", "mounted"),
    [
        ([], True, "mtgrpo-smoke"),
        (["--mirror=s3://b/run"], False, None),
        (["--hosts=2", "--claim=mine"], False, "mine"),
    ],
)
def test_the_work_folder_always_outlives_the_pod(arguments, new_claim, mounted):
    written = manifests(*arguments)
    assert ("PersistentVolumeClaim" in written) == new_claim
    assert pod_of(written)["volumes"][0].get("persistentVolumeClaim", {}).get("claimName") == mounted


def test_values_reach_the_trainer_as_text():
    prompt = f"{AWKWARD} $(HF_HOME) $$ 🙂"
    given = [f"--config.env.system_prompt={prompt}", "--mirror=s3://bucket/run"]
    pod = pod_of(manifests(f"--checkout={REPOSITORY}", f"--env=NOTE={prompt}", *given, BETA="0.5"))
    (_, *command), variables = as_the_kubelet_starts(pod, 0)
    printed = subprocess.run([sys.executable, *command, "--dry-run"], capture_output=True, text=True, check=True).stdout
    assert {*given, "--config.algo.kl_coef=0.5"} <= set(shlex.split(printed)) and variables["NOTE"] == prompt


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (f"--secret=WANDB_API_KEY={TOKEN}", "never as its value"),
        (f"--secret={TOKEN}", "never as its value"),
        (f"--env=HF_TOKEN={TOKEN}", "--secret HF_TOKEN=SECRET:KEY"),
        (f"--mirror=sftp://me:{TOKEN}@store/run", "holds a password"),
        ("--workdir=/tmp/run", "would be lost"),
        ("--workdir=../run", "would be lost"),
        ("--workdir=s3://bucket/run", "--mirror takes a URL"),
        ("--hosts=0", "at least 1"),
        ("--name=My_Run", "small letters"),
    ],
)
def test_a_job_that_would_leak_or_lose_something_is_refused(argument, message):
    done = launcher(argument)
    assert done.returncode and not done.stdout and message in done.stderr
    assert TOKEN not in done.stderr and "Traceback" not in done.stderr


def test_the_image_has_what_the_launchers_expect():
    dockerfile = (REPOSITORY / "Dockerfile").read_text()
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"cuda13", "mirror", "sagemaker"} <= set(re.findall(r"--extra (\w+)", dockerfile)) <= extras.keys()
    copied = re.findall(r"^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.M)
    assert all((REPOSITORY / name).exists() for name in copied)
    checkout = re.search(r"^WORKDIR (.+)", dockerfile, re.M)[1]
    entry = as_the_kubelet_starts(pod_of(manifests()), 0)[0][1].removeprefix(f"{checkout}/")
    assert (REPOSITORY / entry).is_file() and entry.partition("/")[0] in copied


@contextlib.contextmanager
def two_pods(folder, steps):
    """Runs the pods' commands, with `folder` for the claim and loopback for the Service's names."""
    pod = pod_of(
        manifests("--hosts=2", "--gpus=0", f"--checkout={REPOSITORY}", *flags(SFT_ALONE | {"sft.steps": steps}))
    )
    port = free_port()

    def local(text):
        text = re.sub(r"mtgrpo-smoke-\d\.mtgrpo-smoke", "127.0.0.1", text).replace(":29400", f":{port}")
        return re.sub(r"^(--workdir=)?/work/", lambda found: f"{found[1] or ''}{folder}/", text)

    with contextlib.ExitStack() as stack:
        runs = []
        for index in range(2):
            (program, entry, *arguments), variables = as_the_kubelet_starts(pod, index)
            assert program == "python3"
            variables = {name: local(value) for name, value in variables.items()}
            command = [sys.executable, entry, *map(local, arguments)]
            runs.append(stack.enter_context(Started(command, folder, **variables)))
        yield runs


@pytest.mark.slow
def test_the_pods_commands_train_as_two_processes(tmp_path):
    with two_pods(tmp_path, 2) as runs:
        assert "'fsdp': 2" in "".join(run.finish(0) for run in runs)
    assert len(metrics(tmp_path / "smoke", "sft")) == 2
    assert (tmp_path / "smoke/export/model.safetensors").is_file()


@pytest.mark.soak
def test_an_evicted_pod_makes_both_save_and_their_successors_go_on(tmp_path):
    _, not_counted = manifests()["Job"]["spec"]["podFailurePolicy"]["rules"]
    (status,) = not_counted["onExitCodes"]["values"]
    with two_pods(tmp_path, 10_000) as runs:
        runs[0].until("sft 2:")
        runs[1].process.terminate()
        for run in runs:
            run.finish(status)
    (saved,) = checkpoints(tmp_path / "smoke")
    with two_pods(tmp_path, saved + 1) as runs:
        assert f"Going on after SFT step {saved}" in "".join(run.finish(0) for run in runs)
