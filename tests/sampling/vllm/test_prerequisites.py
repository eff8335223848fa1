"""What vLLM needs on GPUs. The loader, the compiler and the headers are real; libcuda and nvidia-smi are stand-ins."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import running

from mtgrpo_jax.cli import main
from mtgrpo_jax.sampling.vllm import install
from mtgrpo_jax.sampling.vllm.hardware import unmet_prerequisites, visible_gpus

PYTHON = Path(sys.executable)
OLD_DRIVER = "needs NVIDIA driver 580 or later, but this machine's driver stops at CUDA 12.4"


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    """Folders for LD_LIBRARY_PATH, by the CUDA version that their libcuda gives."""
    folders = {version: tmp_path_factory.mktemp("cuda") for version in ("12.4", "13.0", "broken")}
    for version, number in (("12.4", 12040), ("13.0", 13000)):
        source = f"int cuDriverGetVersion(int *version) {{ *version = {number}; return 0; }}"
        command = ["gcc", "-shared", "-o", folders[version] / "libcuda.so.1", "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
    (folders["broken"] / "libcuda.so.1").touch()
    return {version: str(folder) for version, folder in folders.items()}


@pytest.fixture
def check(libcuda):
    def problems(*drivers, python=PYTHON, capability=8.0, **variables):
        libraries = os.pathsep.join(libcuda[version] for version in drivers)
        environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": libraries} | variables
        return list(unmet_prerequisites(python, environment, capability))

    return problems


def environment_with_vllm(folder, cuda):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for name in ("vllm", "torch"):
        (packages / name).mkdir()
        (packages / name / "__init__.py").write_text("raise SystemExit('importing it takes seconds')")
    (packages / "torch" / "version.py").write_text(f"cuda = {cuda!r}")
    return folder / "bin" / "python"


def test_machines_that_work_are_not_refused(check, tmp_path):
    assert check("13.0") == []
    assert check("13.0", capability=7.5) == []
    assert check("13.0", "12.4") == [], "forward-compatibility libraries come before the driver's own"
    assert check("12.4", VLLM_ENABLE_CUDA_COMPATIBILITY="1") == []
    assert check("12.4", python=environment_with_vllm(tmp_path, "12.9"), capability=7.0) == []
    assert check("broken", capability=None) == [], "a login node has no driver"


@pytest.mark.parametrize(
    ("driver", "options", "message"),
    [
        ("12.4", {}, OLD_DRIVER),
        ("broken", {}, "cannot load libcuda.so.1"),
        ("13.0", {"capability": 7.0}, "compute capability 7.5 or more, and this one has 7.0"),
        ("13.0", {"PATH": "/nowhere"}, "neither gcc nor clang is on PATH"),
        ("13.0", {"CC": "gcc-99"}, "CC=gcc-99 is not a program"),
    ],
)
def test_what_is_missing_is_named(check, driver, options, message):
    (problem,) = check(driver, **options)
    assert message in problem


def test_a_compiler_without_the_c_librarys_headers_is_named(check, tmp_path):
    (problem,) = check("13.0", CC=str(program(tmp_path / "cc", 'exec gcc -nostdinc "$@"')))
    assert "cannot compile Python.h" in problem and "error: " in problem


def test_the_headers_are_those_of_vllms_own_python(check, tmp_path):
    python = environment_with_vllm(tmp_path, "13.0")
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "moved.pth").write_text(
        f"import sysconfig; sysconfig.get_config_vars()['installed_base'] = '{tmp_path}'"
    )
    (problem,) = check("13.0", python=python)
    assert f"{tmp_path}/include/python3." in problem and "has no Python.h" in problem
    assert len(check("12.4", python=python, CC="gcc-99")) == 3, "all are named at once"
    assert check("13.0", python=python, CPATH=sysconfig.get_path("include")) == []


@pytest.fixture
def old_machine(libcuda, tmp_path, monkeypatch):
    """Two A100s under an old driver, and no way to download."""
    program(tmp_path / "nvidia-smi", "echo 0; echo 1")
    variables = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": libcuda["12.4"],
        "CUDA_VISIBLE_DEVICES": "0,1",
        "XDG_DATA_HOME": tmp_path,
        "UV_OFFLINE": 1,
        "UV_CACHE_DIR": tmp_path / "cache",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    visible_gpus.cache_clear()
    yield
    visible_gpus.cache_clear()


def test_the_installer_refuses_before_it_installs_unless_it_is_for_another_machine(old_machine, capfd):
    assert main(["install-vllm"]) == 1
    assert OLD_DRIVER in capfd.readouterr().err and not install.home().exists()
    main(["install-vllm", "--gpu"])
    assert OLD_DRIVER in capfd.readouterr().err and install.home().exists()


@pytest.mark.parametrize(
    ("name", "message"), [("python3.99", "--python: python3.99 is not a program"), ("false", "does not run as vLLM's")]
)
def test_the_installer_refuses_what_is_not_a_python(old_machine, capfd, name, message):
    assert main(["install-vllm", "--python", name]) == 1
    assert message in capfd.readouterr().err


def test_the_cpu_build_gets_a_python_for_which_torch_is_on_offer(old_machine, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    (tmp_path / "torch-2.13.0+cpu-cp399-cp399-linux_x86_64.whl").touch()
    assert main(["install-vllm", "--cpu"]) == 1
    assert "venv --clear --python python3.99" in capfd.readouterr().err
    ours = f"cp3{sys.version_info.minor}"
    (tmp_path / f"torch-2.13.0+cpu-{ours}-{ours}-linux_x86_64.whl").touch()
    main(["install-vllm", "--cpu"])
    assert (install.home() / "bin" / "python").samefile(sys.executable)


@pytest.mark.slow
def test_doctor_names_it_and_a_run_stops_before_sft(old_machine, models, tmp_path, capfd):
    python = environment_with_vllm(tmp_path / "vllm", "13.0")
    settings = {"model.name": models["qwen3"], "rollout.engine": "vllm", "vllm.python": python, "sft.steps": 2}
    assert OLD_DRIVER in running.train(tmp_path / "run", settings, status=1)
    assert running.metrics(tmp_path / "run", "sft") == []
    assert main(["doctor", "--config=smoke", *(f"--config.{name}={value}" for name, value in settings.items())]) == 1
    assert OLD_DRIVER in capfd.readouterr().out
