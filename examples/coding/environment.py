from mtgrpo_jax import Environment, Episode


def bash(command: str, episode: Episode) -> str:
    """Runs a shell command."""
    return episode.run(command, timeout=20).output


def tests_pass(episode: Episode) -> bool:
    """The right output stays outside the sandbox, so code that exits early or reads its tests gains nothing."""
    tests = episode.task.extra["hidden_tests"]
    return episode.run("python -S test.py", files={"test.py": tests["script"]}, timeout=20).output == tests["output"]


class WithShell(Environment):
    def own_tools(self) -> list:
        return [bash]
