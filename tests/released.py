"""The code of a release, from the repository's history."""

import subprocess

import pytest
from running import REPOSITORY

RELEASES = ["996ef2c"]


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit {commit}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
