#!/usr/bin/env python3
"""Starts a SageMaker training job, from an image that holds this checkout. Only starting it needs boto3."""

from __future__ import annotations

import argparse
import json
import re
import time
from typing import Any

from jobs import add_job_arguments, entry_command, job_name, mention_unsent_secrets, positive
from sagemaker_entry import CHANNELS, SHARED
from sagemaker_secrets import HYPERPARAMETER, check_reference
from variables import Refusal, Training, new_parser, parse


def main() -> None:
    parser = new_parser(__doc__)
    add_job_arguments(parser)
    parser.add_argument("--role", required=True, metavar="ARN", help="the job's execution role")
    parser.add_argument("--s3", required=True, metavar="URI", help="for the model and the checkpoints; reuse to resume")
    parser.add_argument("--instance-type", required=True, metavar="TYPE", help="such as ml.p5.48xlarge")
    parser.add_argument("--instances", type=positive, default=1, metavar="N", help="more than 1 needs --file-system")
    parser.add_argument("--hours", type=float, default=24, help="the time limit")
    parser.add_argument("--spot", action="store_true", help="use spot instances, and wait as long again for them")
    parser.add_argument("--channel", action="append", default=[], metavar="NAME=URI", help=", ".join(CHANNELS))
    parser.add_argument("--file-system", metavar="KIND:ID:DIR", help="EFS:fs-...:/runs or FSxLustre:fs-...:/mount/runs")
    parser.add_argument("--subnet", action="append", default=[], metavar="ID")
    parser.add_argument("--security-group", action="append", default=[], metavar="ID")
    parser.add_argument(
        "--secret",
        action="append",
        type=_secret,
        default=[],
        metavar="NAME=ARN",
        help="a variable, such as HF_TOKEN or WANDB_API_KEY, that the job reads from AWS Secrets Manager",
    )
    parser.add_argument("--region", help="default: boto3's")
    args, training = parse(parser)
    request = _request(args, training)
    mention_unsent_secrets(dict(args.secret), "ARN")
    print(json.dumps(request, indent=2) if args.dry_run else _submit(request, args.region))


def _request(args: argparse.Namespace, training: Training) -> dict[str, Any]:
    if args.instances > 1 and not args.file_system:
        raise Refusal("SageMaker's hosts share no disk, and all need the work folder. Give --file-system.")
    if (args.file_system or args.subnet or args.security_group) and not (args.subnet and args.security_group):
        raise Refusal("A job in your network, as --file-system needs, takes both --subnet and --security-group.")
    s3, seconds = _s3(args.s3).rstrip("/"), round(args.hours * 3600)
    settings = {f"config.{name}": value for name, value in training.settings.items()}
    extras = {"OUTPUT_DIR": training.workdir, "mirror": training.mirror, "debug": "true" * training.debug}
    extras |= {HYPERPARAMETER + variable: arn for variable, arn in args.secret}
    request: dict[str, Any] = {
        "TrainingJobName": job_name(training.config) + time.strftime("-%Y%m%d-%H%M%S", time.gmtime()),
        "RoleArn": args.role,
        "AlgorithmSpecification": {
            "TrainingImage": args.image,
            "TrainingInputMode": "File",
            "ContainerEntrypoint": entry_command(args.checkout, "sagemaker_entry.py"),
        },
        "HyperParameters": {"config": training.config} | settings | {k: v for k, v in extras.items() if v},
        "ResourceConfig": {
            "InstanceType": args.instance_type,
            "InstanceCount": args.instances,
            "VolumeSizeInGB": args.volume_gb,
        },
        "OutputDataConfig": {"S3OutputPath": f"{s3}/output"},
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds},
    }
    channels = [_channel(text) for text in args.channel]
    if args.file_system:
        channels.append(_file_system(args.file_system))
    else:
        request["CheckpointConfig"] = {"S3Uri": f"{s3}/checkpoints", "LocalPath": "/opt/ml/checkpoints"}
    if channels:
        request["InputDataConfig"] = channels
    if args.subnet:
        request["VpcConfig"] = {"Subnets": args.subnet, "SecurityGroupIds": args.security_group}
    if args.spot:
        request["EnableManagedSpotTraining"] = True
        request["StoppingCondition"]["MaxWaitTimeInSeconds"] = 2 * seconds
    return request


def _secret(text: str) -> tuple[str, str]:
    name, _, arn = text.partition("=")
    check_reference(name, arn)
    return name, arn


def _channel(text: str) -> dict[str, Any]:
    name, _, uri = text.partition("=")
    source = {"S3DataType": "S3Prefix", "S3Uri": _s3(uri), "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _file_system(text: str) -> dict[str, Any]:
    if not (found := re.fullmatch(r"(EFS|FSxLustre):(fs-[0-9a-f]+):(/.*)", text)):
        raise Refusal(f"--file-system must be EFS:fs-ID:/DIR or FSxLustre:fs-ID:/DIR, not {text!r}.")
    kind, identifier, folder = found.groups()
    source = {"FileSystemType": kind, "FileSystemId": identifier, "DirectoryPath": folder, "FileSystemAccessMode": "rw"}
    return {"ChannelName": SHARED, "DataSource": {"FileSystemDataSource": source}}


def _s3(uri: str) -> str:
    if not uri.startswith("s3://"):
        raise Refusal(f"--s3 and --channel NAME= take an s3://bucket/prefix, not {uri!r}.")
    return uri


def _submit(request: dict[str, Any], region: str | None) -> str:
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise Refusal("Starting a job needs boto3: pip install boto3. --dry-run does not.") from None
    try:
        return boto3.client("sagemaker", region_name=region).create_training_job(**request)["TrainingJobArn"]
    except (BotoCoreError, ClientError) as error:
        raise Refusal(f"SageMaker did not start the job: {error}") from error


if __name__ == "__main__":
    main()
