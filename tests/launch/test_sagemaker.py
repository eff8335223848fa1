"""The entry point on a local copy of SageMaker's folder, and the job launcher against a stand-in on loopback."""

import contextlib
import http.server
import json
import os
import shlex
import subprocess
import threading

import pytest
from launching import AWKWARD, SFT_ALONE, Started, checkpoints, flags, free_port, script
from running import environment, metrics

JOB = [
    "--image=123456789012.dkr.ecr.eu-west-1.amazonaws.com/mtgrpo",
    "--role=arn:aws:iam::123456789012:role/train",
    "--s3=s3://bucket/run/",
    "--instance-type=ml.p5.48xlarge",
    "--config=smoke",
]
NETWORK = ["--instances=2", "--file-system=EFS:fs-0123abcd:/runs", "--subnet=subnet-1", "--security-group=sg-1"]
ARN = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:"
TOKEN, KEY = "hf_madeUpForThisTest", "0123456789abcdef0123456789abcdef"


def job(*arguments, status=0, **variables):
    command = [*script("sagemaker_job"), *JOB, *arguments]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else done.stdout


def container(root, hyperparameters, hosts=("algo-1",), number=0):
    for name in ("input/config", "input/data", "output", "model", "checkpoints"):
        (root / name).mkdir(parents=True, exist_ok=True)
    resources = {"current_host": hosts[number], "hosts": hosts, "network_interface_name": "lo"}
    (root / "input/config/resourceconfig.json").write_text(json.dumps(resources))
    (root / "input/config/hyperparameters.json").write_text(json.dumps(hyperparameters))
    return [*script("sagemaker_entry"), "train", f"--root={root}"]


def test_what_the_job_launcher_sends_becomes_the_entry_points_command(tmp_path):
    mirror = "--mirror=gs://bucket/run"
    request = json.loads(job("--dry-run", "--spot", "--hours=2", mirror, MODEL_NAME=AWKWARD, OUTPUT_DIR="first"))
    assert request["CheckpointConfig"] == {"S3Uri": "s3://bucket/run/checkpoints", "LocalPath": "/opt/ml/checkpoints"}
    assert request["EnableManagedSpotTraining"]
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 7200, "MaxWaitTimeInSeconds": 14400}
    entry = container(tmp_path, request["HyperParameters"])
    (tasks := tmp_path / "input/data/train/tasks.csv").parent.mkdir()
    tasks.touch()
    with Started([*entry, "--dry-run"], tmp_path, BETA="0.5") as run:
        words = shlex.split(run.finish(0).splitlines()[-1])
    given = flags({"model.name": AWKWARD, "algo.kl_coef": 0.5, "data.train": tasks})
    assert {f"--workdir={tmp_path}/checkpoints/first", mirror, *given} <= set(words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--instances=2"], "share no disk"),
        (NETWORK[:3], "--security-group"),
        ([*NETWORK, "--file-system=fs-0123abcd"], "must be EFS:"),
        (["--channel=train=tasks.csv"], "s3://bucket/prefix"),
    ],
)
def test_a_job_that_cannot_work_is_refused(arguments, message):
    assert message in job("--dry-run", *arguments, status=1)


@pytest.mark.parametrize(
    ("hyperparameters", "hosts", "message"),
    [
        ({"config": "smoke"}, ("127.0.0.1", "127.0.0.2"), "share no disk"),
        ({"config": "smoke", "OUTPUT_DIR": "/tmp/run"}, ("algo-1",), "would be lost"),
        ({"config": "smoke", "OUTPUT_DIR": "s3://bucket/run"}, ("algo-1",), "and not a URL"),
        ({"config": "smoke", "epochs": "2"}, ("algo-1",), "epochs is not understood"),
        ({"config": "smoke", "config.train.step": "2"}, ("algo-1",), "There is no setting train.step."),
    ],
)
def test_the_cause_of_a_failure_is_left_for_sagemaker(tmp_path, hyperparameters, hosts, message):
    with Started(container(tmp_path, hyperparameters, hosts), tmp_path) as run:
        run.finish(1)
    assert message in (tmp_path / "output" / "failure").read_text()


@pytest.mark.parametrize(
    ("answer", "is_used"),
    [
        ("echo 535.216.01; echo 535.216.01", True),
        ("echo 580.65.06", True),
        ("echo 580.105.08; echo 580.105.08", False),
        ("echo 595.45.04", False),
        ("echo No devices were found; exit 6", False),
    ],
)
def test_the_images_cuda_comes_first_where_the_hosts_driver_is_older(tmp_path, answer, is_used):
    (compat := tmp_path / "compat").mkdir()
    (compat / "libcuda.so.580.105.08").touch()
    (compat / "libcuda.so.1").symlink_to("libcuda.so.580.105.08")
    for name, text in {"nvidia-smi": answer, "trainer": 'echo "Error: $LD_LIBRARY_PATH"; exit 1'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    entry = [*container(tmp_path, {"config": "smoke"}), f"--cuda-compat={compat}"]
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": str(tmp_path / "trainer")}
    with Started(entry, tmp_path, LD_LIBRARY_PATH="/image/lib", **variables) as run:
        run.finish(1)
    assert (tmp_path / "output" / "failure").read_text() == f"{compat}:" * is_used + "/image/lib"


def test_boto3_accepts_the_request(tmp_path):
    pytest.importorskip("boto3")
    received = []

    class StandIn(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"TrainingJobArn": "the job"}')

    with http.server.HTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "none")
        variables |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
        variables |= {"AWS_ENDPOINT_URL_SAGEMAKER": f"http://127.0.0.1:{server.server_port}"}
        variables |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false"}
        for arguments in (["--spot", "--channel=train=s3://bucket/tasks"], NETWORK):
            assert job("--region=eu-west-1", *arguments, **variables) == "the job\n"
        server.shutdown()
    assert [request["InputDataConfig"][0]["ChannelName"] for request in received] == ["train", "shared"]
    assert received[1]["InputDataConfig"][0]["DataSource"]["FileSystemDataSource"]["FileSystemAccessMode"] == "rw"


class SecretsManager(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        name = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["SecretId"].removeprefix(ARN)
        text = self.server.secrets.get(name)
        self.send_response(200 if text else 400)
        self.end_headers()
        self.wfile.write(json.dumps({"SecretString": text} if text else {"__type": "AccessDeniedException"}).encode())


@pytest.fixture
def secrets(tmp_path, monkeypatch):
    pytest.importorskip("boto3")
    with http.server.HTTPServer(("127.0.0.1", 0), SecretsManager) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "none")
        variables |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
        variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        for name, value in (variables | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(name, value)
        server.secrets = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.secrets
        server.shutdown()


def test_secrets_reach_the_trainers_environment_and_nothing_else(tmp_path, secrets):
    secrets |= {"plain": f"{TOKEN}\n", "pairs": json.dumps({"a": "b", "WANDB_API_KEY": KEY}), "pair": '{"key": "c"}'}
    names = {"HF_TOKEN": "plain", "WANDB_API_KEY": "pairs", "OTHER": "pair"}
    request = job("--dry-run", *(f"--secret={name}={ARN}{secret}" for name, secret in names.items()), HF_TOKEN=TOKEN)
    trainer = tmp_path / "trainer"
    trainer.write_text('#!/bin/sh\nprintf "%s," "$HF_TOKEN" "$WANDB_API_KEY" "$OTHER" > got\necho "$@"\nexit 1\n')
    trainer.chmod(0o755)
    entry = container(tmp_path / "ml", json.loads(request)["HyperParameters"])
    with Started(entry, tmp_path, PYTHON=str(trainer)) as run:
        shown = request + run.finish(1)
    assert (tmp_path / "got").read_text() == f"{TOKEN},{KEY},c,"
    shown += "".join(path.read_text() for path in (tmp_path / "ml").rglob("*") if path.is_file())
    assert "--config=smoke" in shown and TOKEN not in shown and KEY not in shown


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"secret.HF_TOKEN": f"{ARN}denied"}, "needs secretsmanager:GetSecretValue"),
        ({"secret.HF_TOKEN": f"{ARN}pairs"}, "have a key named HF_TOKEN"),
        ({"secret.HF_TOKEN": TOKEN}, "never as its value"),
        ({"HF_TOKEN": TOKEN}, "with its ARN as secret.NAME"),
    ],
)
def test_a_secret_that_cannot_be_used_stops_the_job_without_showing_it(tmp_path, secrets, given, message):
    secrets["pairs"] = json.dumps({"a": TOKEN, "b": TOKEN})
    with Started(container(tmp_path, {"config": "smoke"} | given), tmp_path) as run:
        output = run.finish(1)
    failure = (tmp_path / "output/failure").read_text()
    assert message in failure and TOKEN not in output + failure


@pytest.mark.parametrize("words", [[f"HF_TOKEN={TOKEN}"], [TOKEN], ["HF_TOKEN", TOKEN]])
def test_the_launcher_refuses_a_value_without_repeating_it(words):
    said = job("--dry-run", "--secret", *words, status=1)
    assert "never as its value" in said and TOKEN not in said


def hyperparameters(steps):
    return {"config": "smoke"} | {f"config.{k}": str(v) for k, v in (SFT_ALONE | {"sft.steps": steps}).items()}


@pytest.mark.slow
def test_a_spot_instance_saves_and_its_successor_goes_on(tmp_path):
    with Started(container(tmp_path / "first", hyperparameters(10_000)), tmp_path) as run:
        run.until("sft 2:")
        run.process.terminate()
        run.finish(143, seconds=120)
    (saved,) = checkpoints(tmp_path / "first/checkpoints/smoke")
    (tmp_path / "next").mkdir()
    (tmp_path / "first/checkpoints").rename(tmp_path / "next/checkpoints")  # all that outlives an instance
    with Started(container(tmp_path / "next", hyperparameters(saved + 1)), tmp_path) as run:
        assert f"Going on after SFT step {saved}" in run.finish(0)
    assert {"config.json", "model.safetensors"} <= {path.name for path in (tmp_path / "next/model").iterdir()}


@pytest.mark.soak
def test_two_containers_train_on_a_shared_file_system(tmp_path):
    (tmp_path / "efs").mkdir()
    port = free_port()
    with contextlib.ExitStack() as stack:
        runs = []
        for number in range(2):
            entry = container(tmp_path / str(number), hyperparameters(2), ("127.0.0.1", "127.0.0.2"), number)
            (tmp_path / str(number) / "input/data/shared").symlink_to(tmp_path / "efs")
            runs.append(stack.enter_context(Started([*entry, f"--port={port}"], tmp_path)))
        assert "'fsdp': 2" in "".join(run.finish(0) for run in runs)
    assert len(metrics(tmp_path / "efs/smoke", "sft")) == 2
    assert (tmp_path / "0/model/model.safetensors").is_file() and not list((tmp_path / "1/model").iterdir())
