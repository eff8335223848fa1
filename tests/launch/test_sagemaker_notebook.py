"""Executes notebooks/sagemaker.ipynb, with every AWS endpoint pointed at a stand-in on loopback."""

import http.server
import io
import json
import os
import tarfile
import threading

import nbclient
import nbformat
import pytest
from running import REPOSITORY

from mtgrpo_jax.config.recipes import find_config, load_config

NOTEBOOK = REPOSITORY / "notebooks" / "sagemaker.ipynb"


class StandIn(http.server.BaseHTTPRequestHandler):
    """SageMaker's calls are POSTs, and S3's are the rest."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.headers["X-Amz-Target"].removeprefix("SageMaker."), request))
        name = request["TrainingJobName"]
        job = {
            "TrainingJobArn": f"arn:aws:sagemaker:us-east-1:123456789012:training-job/{name}",
            "ModelArtifacts": {"S3ModelArtifacts": f"s3://bucket/output/{name}/output/model.tar.gz"},
        }
        self.answer(json.dumps(job | self.server.states.pop(0)).encode())

    def do_GET(self):
        self.server.received.append((self.command, self.path))
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            archive.addfile(tarfile.TarInfo("model.safetensors"))
        self.answer(packed.getvalue())

    do_HEAD = do_GET

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


@pytest.fixture
def aws(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.received, server.states = [], []
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "none")
        variables |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
        variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        variables |= {"AWS_EC2_METADATA_DISABLED": "true", "IPYTHONDIR": str(tmp_path / "ipython")}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def execute(checkout, *, launch=False):
    """What each code cell printed, by its id."""
    (checkout / "launch").symlink_to(REPOSITORY / "launch")
    (checkout / "notebooks").mkdir()
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = {cell.id: cell for cell in notebook.cells if cell.cell_type == "code"}
    assert not any(cell.outputs for cell in cells.values())
    if launch:
        cells["settings"].source += "\nLAUNCH = True"
        cells["watch"].source = cells["watch"].source.replace("sleep(30)", "sleep(0)")
    nbclient.execute(notebook, cwd=checkout / "notebooks", timeout=120)
    return {id: "".join(out.text for out in cell.outputs if out.name == "stdout") for id, cell in cells.items()}


def state(status, secondary, **more):
    return {"TrainingJobStatus": status, "SecondaryStatus": secondary, **more}


def test_as_it_stands_it_prints_a_request_and_sends_nothing(tmp_path, aws):
    request = json.loads(execute(tmp_path)["dry-run"])
    assert aws.received == []
    assert request["ResourceConfig"]["InstanceType"] == "ml.p5.4xlarge"
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 4 * 3600}
    assert request["CheckpointConfig"]["S3Uri"] == "s3://your-bucket/run-1/checkpoints"
    given = request["HyperParameters"]
    config = load_config(find_config(given.pop("config")), [f"--{name}={value}" for name, value in given.items()])
    assert (config.model.name, config.train.steps) == ("Qwen/Qwen3-0.6B", 100)


@pytest.mark.slow
def test_switched_on_it_starts_one_job_waits_and_unpacks_the_model(tmp_path, aws):
    aws.states += [{}, *[state("InProgress", "Training")] * 2, state("Completed", "Completed")]
    printed = execute(tmp_path, launch=True)
    (action, request), *later = aws.received
    name = request["TrainingJobName"]
    assert action == "CreateTrainingJob"
    assert request | {"TrainingJobName": ""} == json.loads(printed["dry-run"]) | {"TrainingJobName": ""}
    assert later[:3] == [("DescribeTrainingJob", {"TrainingJobName": name})] * 3
    assert later[-1] == ("GET", f"/bucket/output/{name}/output/model.tar.gz")
    assert printed["watch"].split()[1::2] == ["Training", "Completed"]
    assert (tmp_path / "notebooks" / "runs" / name / "model.safetensors").is_file()


@pytest.mark.slow
def test_a_failed_job_shows_its_cause(tmp_path, aws):
    aws.states += [{}, state("Failed", "Failed", FailureReason="There is no setting train.step.")]
    with pytest.raises(nbclient.exceptions.CellExecutionError, match=r"left no model: There is no setting train\.step"):
        execute(tmp_path, launch=True)
