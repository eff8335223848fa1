"""A real S3 server on loopback, with made-up keys: SeaweedFS, which `make seaweedfs` installs."""

import json
import os
import socket
import subprocess

import boto3
import botocore.config
import tenacity
from running import REPOSITORY

WEED = REPOSITORY / ".venv-seaweedfs" / "bin" / "weed"
BUCKET, ACCESS_KEY, SECRET_KEY = "runs", "MADEUPACCESSKEY", "made-up-secret-0123456789"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Seaweed:
    """`variables` lead a client to this server and to nothing else. It keeps its data from `kill` to `start`."""

    def __init__(self, folder):
        assert WEED.is_file(), "Run: make seaweedfs"
        self._folder = folder
        sockets = {name: socket.create_server(("127.0.0.1", 0)) for name in _PORTS}
        self._ports = {name: held.getsockname()[1] for name, held in sockets.items()}
        for held in sockets.values():
            held.close()
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "trainer", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        """Call it with `variables` in the environment."""
        flags = self._ports | {
            "dir": self._folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        with (self._folder / "weed.log").open("ab") as log:
            command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self.client = boto3.Session().client("s3", config=botocore.config.Config(retries={"max_attempts": 0}))
        patiently = tenacity.Retrying(stop=tenacity.stop_after_delay(180), wait=tenacity.wait_fixed(0.3), reraise=True)
        patiently(self._check_ready)

    def _check_ready(self):
        if not self.client.list_buckets()["Buckets"]:
            self.client.create_bucket(Bucket=BUCKET)
        self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
        return {found["Key"].removeprefix(f"{prefix}/") for page in pages for found in page.get("Contents", ())}

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
