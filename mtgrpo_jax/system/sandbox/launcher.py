"""The first program in an episode's sandbox. It sets the limits, and then becomes the command.

It runs as a script, and needs only the standard library. `link` is a socket to the trainer, or -1.
"""

import contextlib
import os
import resource
import signal
import sys

STARTED = b"+"


def _main(largest_file: int, link: int, port: int, command: list[str]) -> None:
    inherited = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    if inherited == resource.RLIM_INFINITY or largest_file < inherited:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, Linux ends these processes before the trainer
    if port:
        _hand_over_port(link, port)
    elif link >= 0:
        os.write(link, STARTED)
        os.close(link)
    # Python ignores SIGPIPE and SIGXFSZ. The second stays so, and a file that grows too long just gets an error.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def _hand_over_port(link: int, port: int) -> None:
    """Listens on the sandbox's own loopback, and gives that socket to the trainer, which then accepts its calls."""
    import socket  # slow to import, and only an agent needs it

    with socket.socket(fileno=link) as trainer, socket.create_server(("127.0.0.1", port)) as listener:
        socket.send_fds(trainer, [STARTED], [listener.fileno()])


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
