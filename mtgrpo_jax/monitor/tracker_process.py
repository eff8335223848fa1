"""A tracker's process. It reads the run, then its steps, then its end, and answers each with a line of JSON."""

import importlib
import json
import logging
import os
import signal
import sys
from types import ModuleType

CHECK_LOGIN = "--check-login"  # only exits, with the status NO_LOGIN if the client finds no key
NO_LOGIN = 3


class _UploadErrors(logging.Handler):
    """Weave uploads in threads, and only logs what fails there."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.text) < 1000:  # the cause may come some lines after the first
            self.text += record.getMessage().partition("Traceback")[0] + "\n"


def _client_module(package: str) -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # a crash report may hold local variables
    os.environ.pop("WANDB_SERVICE", None)  # that of a W&B run in the user's own process
    return importlib.import_module(f"mtgrpo_jax.monitor.{package}_client")


def main(package: str) -> None:
    # The clients get no part of the pipes: a prompt reads nothing, and what they print goes nowhere.
    lines, answers = open(os.dup(0)), open(os.dup(1), "w")  # noqa: SIM115
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    # A scheduler signals every process of a job. The run says when this one is done, and its supervisor kills it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    logging.getLogger("weave").addHandler(errors := _UploadErrors(logging.ERROR))

    def answer(**fields: str) -> None:
        print(json.dumps({"upload_errors": errors.text, **fields}), file=answers, flush=True)

    try:
        client = _client_module(package).Client(json.loads(lines.readline()))
        answer(address=client.address)
        while "line" in (message := json.loads(lines.readline() or '{"failed": true}')):
            client.write(**message)
            answer()
        client.close(**message)
        answer()
    except BaseException as error:
        answer(error=f"{type(error).__name__}: {error}")
    finally:
        os._exit(0)  # the clients' exit handlers would wait for the network again


if __name__ == "__main__":
    if CHECK_LOGIN in sys.argv:
        sys.exit(0 if _client_module(sys.argv[1]).can_log_in() else NO_LOGIN)
    main(sys.argv[1])
