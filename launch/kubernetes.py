#!/usr/bin/env python3
"""Prints the manifests of a Kubernetes Job that trains on one host or several, for `kubectl apply -f -`."""

from __future__ import annotations

import argparse
import json
import re
import sys
from typing import Any

from jobs import (
    LONGEST_NAME,
    add_job_arguments,
    entry_command,
    job_name,
    lasting_workdir,
    mention_unsent_secrets,
    positive,
)
from processes import PORT, place
from variables import Refusal, Training, new_parser, parse

Manifest = dict[str, Any]

_VOLUME = "/work"
_GPU = "nvidia.com/gpu"
_RUN_LABEL = "mtgrpo/run"
_INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
_SAVED_AFTER_SIGTERM = 143  # the exit status
_OBJECT_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_SECRET_NAME = re.compile(r"(?i)(TOKEN|KEY|SECRET|PASSWORD)$")
_URL_LOGIN = re.compile(r"://[^/\s]*:[^/\s]*@")


def main() -> None:
    args, training = parse(_parser())
    args.name = args.name or job_name(training.workdir or training.config)
    training.workdir = lasting_workdir(training, _VOLUME)
    mention_unsent_secrets(dict(args.secret), "SECRET:KEY")

    manifests = [_service(args), _network_policy(args)]
    if not args.claim and (args.hosts > 1 or not training.mirror):  # one host can resume from its mirror alone
        args.claim = args.name
        manifests.append(_claim(args))
        print(f"The claim {args.claim} will hold the run. `kubectl delete -f` would delete it too.", file=sys.stderr)
    manifests.append(_job(args, _pod(args, training)))
    # JSON is YAML too, and no reader mistakes one of its strings for a number or a switch.
    text = "".join(f"---\n{json.dumps(manifest, indent=2, ensure_ascii=False)}\n" for manifest in manifests)
    sys.stdout.buffer.write(text.encode())


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(__doc__)
    add_job_arguments(parser)
    add = parser.add_argument
    add("--name", type=_run_name, help="of the Job and its parts; default: from the work folder's name")
    add("--namespace", type=_object_name, help="default: kubectl's")
    add("--hosts", type=positive, default=1, metavar="N", help="pods that train together")
    add("--gpus", type=_count, default=1, metavar="N", help="for each pod")
    add("--cpus", type=positive, default=8, metavar="N", help="that each pod requests; it may use more")
    add("--memory-gib", type=positive, default=32, metavar="GIB", help="that each pod requests; it may use more")
    add("--shm-gib", type=positive, default=16, metavar="GIB", help="the size of /dev/shm, for NCCL and vLLM")
    add("--node-selector", type=_pair, action="append", default=[], metavar="LABEL=VALUE")
    volume = parser.add_mutually_exclusive_group()
    volume.add_argument(
        "--claim", type=_object_name, help=f"an existing claim to mount at {_VOLUME}; default: a new one"
    )
    volume.add_argument("--storage-class", type=_object_name, metavar="NAME", help="of the new claim")
    add("--secret", type=_secret, action="append", default=[], metavar="NAME=SECRET:KEY", help="a variable in a Secret")
    add("--env", type=_variable, action="append", default=[], metavar="NAME=VALUE", help="a variable that is no secret")
    add("--pull-secret", type=_object_name, metavar="SECRET", help="for the image's registry")
    add("--service-account", type=_object_name, metavar="NAME", help="such as one that may write to the mirror")
    add("--grace-seconds", type=positive, default=900, metavar="S", help="for a pod that is stopped to save")
    add("--retries", type=_count, default=6, metavar="N", help="failures of the run after which it starts again")
    return parser


def _count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _run_name(text: str) -> str:
    if len(text) > LONGEST_NAME or not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", text):
        raise Refusal(f"--name takes up to {LONGEST_NAME} small letters, digits and hyphens, and starts with a letter.")
    return text


def _object_name(text: str) -> str:
    if not re.fullmatch(_OBJECT_NAME, text):
        raise argparse.ArgumentTypeError("a name in Kubernetes has only small letters, digits, hyphens and dots")
    return text


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("must be a name, = and a value")
    return name, value


def _variable(text: str) -> tuple[str, str]:
    name, value = _pair(text)
    if _SECRET_NAME.search(name):
        raise Refusal(f"Whoever may see the Job would see {name}. Put it in a Secret: --secret {name}=SECRET:KEY")
    return name, value


def _secret(text: str) -> tuple[str, Manifest]:
    """The message does not repeat the argument, since that may be the secret itself."""
    if not (found := re.fullmatch(rf"([A-Za-z_]\w*)=({_OBJECT_NAME}):([\w.-]+)", text, re.ASCII)):
        raise Refusal(
            "A secret is given as a variable's name, a Secret and its key, never as its value: HF_TOKEN=hub:token"
        )
    return found[1], {"secretKeyRef": {"name": found[2], "key": found[3]}}


def _manifest(args: argparse.Namespace, api_version: str, kind: str, spec: Manifest) -> Manifest:
    metadata = {"name": args.name, "labels": {_RUN_LABEL: args.name}} | _given(namespace=args.namespace)
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _given(**fields: Any) -> Manifest:
    return {name: value for name, value in fields.items() if value}


def _service(args: argparse.Namespace) -> Manifest:
    """Gives pod N the name JOB-N.JOB. That resolves only once its container runs, so pods can wait for each other."""
    spec = {"clusterIP": "None", "selector": {_RUN_LABEL: args.name}, "ports": [{"name": "hosts", "port": PORT}]}
    return _manifest(args, "v1", "Service", spec)


def _network_policy(args: argparse.Namespace) -> Manifest:
    """Lets only the run's pods reach each other, since NCCL and JAX's coordination service trust whoever connects."""
    pods = {"podSelector": {"matchLabels": {_RUN_LABEL: args.name}}}
    spec = pods | {"policyTypes": ["Ingress"], "ingress": [{"from": [pods]}]}
    return _manifest(args, "networking.k8s.io/v1", "NetworkPolicy", spec)


def _claim(args: argparse.Namespace) -> Manifest:
    spec = {
        "accessModes": ["ReadWriteMany" if args.hosts > 1 else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{args.volume_gb}Gi"}},
    }
    return _manifest(args, "v1", "PersistentVolumeClaim", spec | _given(storageClassName=args.storage_class))


def _job(args: argparse.Namespace, pod: Manifest) -> Manifest:
    not_the_runs_fault = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [_SAVED_AFTER_SIGTERM]}},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": args.hosts,
        "parallelism": args.hosts,
        "backoffLimit": args.retries * args.hosts,  # all pods fail together, and each one counts
        "podFailurePolicy": {"rules": not_the_runs_fault},
        "podReplacementPolicy": "Failed",  # not while the old pod is still saving
        "template": {"metadata": {"labels": {_RUN_LABEL: args.name}}, "spec": pod},
    }
    return _manifest(args, "batch/v1", "Job", spec)


def _pod(args: argparse.Namespace, training: Training) -> Manifest:
    work: Manifest = {"persistentVolumeClaim": {"claimName": args.claim}} if args.claim else {"emptyDir": {}}
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{args.shm_gib}Gi"}}
    return {
        "subdomain": args.name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": args.grace_seconds,
        "shareProcessNamespace": True,  # so Kubernetes' own process 1 reaps what tools leave behind
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "containers": [_container(args, training)],
        "volumes": [{"name": "work"} | work, {"name": "shm"} | shared_memory],
    } | _given(
        nodeSelector=dict(args.node_selector),
        tolerations=args.gpus and [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}],
        imagePullSecrets=args.pull_secret and [{"name": args.pull_secret}],
        serviceAccountName=args.service_account,
    )


def _container(args: argparse.Namespace, training: Training) -> Manifest:
    names = [f"{args.name}-{number}.{args.name}" for number in range(args.hosts)]
    values = {"HF_HOME": f"{_VOLUME}/.huggingface"}  # the model is downloaded once, for all pods and restarts
    if not args.gpus:  # the image would otherwise see all of its node's GPUs
        values |= {"NVIDIA_VISIBLE_DEVICES": "void", "JAX_PLATFORMS": "cpu"}
    values |= dict(args.env) | place(f"{names[0]}:{PORT}", args.hosts, 0)
    references, peers = dict(args.secret), []
    if args.hosts > 1:
        references["MTGRPO_PROCESS_ID"] = _INDEX
        peers = [f"--peer={name}" for name in names]
    variables: dict[str, Manifest] = {name: {"value": _literal(value)} for name, value in values.items()}
    variables |= {name: {"valueFrom": reference} for name, reference in references.items()}

    requests = {"cpu": str(args.cpus), "memory": f"{args.memory_gib}Gi"}
    if not args.claim:
        requests["ephemeral-storage"] = f"{args.volume_gb}Gi"
    command = [*entry_command(args.checkout, "kubernetes_entry.py"), *peers, *training.flags()]
    return {
        "name": "train",
        "image": args.image,
        "command": [_literal(word) for word in command],
        "env": [{"name": name} | source for name, source in variables.items()],
        "resources": {"requests": requests} | _given(limits=args.gpus and {_GPU: str(args.gpus)}),
        "volumeMounts": [{"name": "work", "mountPath": _VOLUME}, {"name": "shm", "mountPath": "/dev/shm"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _literal(text: str) -> str:
    """Escapes a command's word or a variable's value, in which Kubernetes would replace $(NAME) with a variable."""
    if _URL_LOGIN.search(text):
        raise Refusal("A URL holds a password, which whoever may see the Job would see. Pass it with --secret.")
    return text.replace("$", "$$")


if __name__ == "__main__":
    main()
