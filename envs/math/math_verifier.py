"""Asks math-verify whether two expressions are equal, in a process of its own.

Its own time limit works only on the main thread, and an answer such as 9^{9^{9^9}} can hold the interpreter for ever.
"""

import functools
import importlib.util
import json
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from mtgrpo_jax import UserError
from mtgrpo_jax.tools import ToolFault

_WORKER = Path(__file__).with_name("verifier_process.py")
CPU_SECONDS = 3.0  # for one comparison; in CPU time, so that a busy machine changes no score
_KILLED_BY_THE_ANSWER = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGKILL)  # it used up the time, the stack or memory


class Verifier:
    """`equal` may be called from any thread. The process ends with its input, so it never outlives the trainer."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("math_verify"):
            raise UserError("verify=true needs math-verify: pip install 'mtgrpo_jax[math]'.")
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.equal = functools.lru_cache(maxsize=4096)(self._equal)  # several rewards ask about each reply

    def _equal(self, truth: str, guess: str) -> bool:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                pipe = subprocess.PIPE  # a session of its own keeps Ctrl-C from it while the run saves
                self._process = subprocess.Popen(
                    [sys.executable, _WORKER], stdin=pipe, stdout=pipe, start_new_session=True
                )
                weakref.finalize(self, self._process.communicate)
            assert self._process.stdin and self._process.stdout
            self._process.stdin.write(f"{json.dumps([truth, guess, CPU_SECONDS])}\n".encode())
            self._process.stdin.flush()
            if line := self._process.stdout.readline():
                return json.loads(line)
            if (status := self._process.wait()) not in _KILLED_BY_THE_ANSWER:
                raise ToolFault(f"The process of math-verify ended with status {status}.")
            return False
