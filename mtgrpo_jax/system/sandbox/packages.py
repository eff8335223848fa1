"""Has npx and uvx fetch a command's packages once, outside the sandbox, and finds the program that they would run."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.supervisor import tied

_FETCH_SECONDS = 900
_NPX_TAKES_A_VALUE = ("-p", "--package", "--registry", "--cache", "--userconfig", "--loglevel", "--prefix")
_UVX_TAKES_A_VALUE = (
    *("--from", "-w", "--with", "--with-editable", "--with-requirements", "-c", "--constraints", "--overrides"),
    *("-b", "--build-constraints", "--env-file", "-p", "--python", "--python-platform", "--torch-backend"),
    *("--index", "--default-index", "-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--index-strategy"),
    *("--keyring-provider", "-P", "--upgrade-package", "--resolution", "--prerelease", "--exclude-newer"),
    *("--reinstall-package", "--refresh-package", "--link-mode", "-C", "--config-setting", "--cache-dir", "--color"),
    *("--allow-insecure-host", "--directory", "--project", "--config-file"),
)


def with_fetched_program(command: list[str], variables: Mapping[str, str], cwd: Path) -> list[str]:
    """The command with an installed program in the place of `npx PACKAGE` or `uvx PACKAGE`. Others stay as they are."""
    start = 0
    if Path(command[0]).name == "env":  # as in `env NAME=value uvx ...`
        start = next((at for at, word in enumerate(command) if at and "=" not in word), 0)
    before, (runner, *words) = command[:start], command[start:]
    if Path(runner).name == "npx":
        return before + _npx(runner, words, variables, cwd)
    if Path(runner).name == "uvx":
        return before + _uvx([runner], words, variables, cwd)
    if Path(runner).name == "uv" and words[:2] == ["tool", "run"]:
        return before + _uvx([runner, *words[:2]], words[2:], variables, cwd)
    return command


def _npx(npx: str, words: list[str], variables: Mapping[str, str], cwd: Path) -> list[str]:
    options, named, arguments = _split("npx", words, _NPX_TAKES_A_VALUE)
    names_a_program = _has_option(options, "-p", "--package")
    for folder in () if names_a_program or "/" in named else (cwd, *cwd.parents):
        if (own := folder / "node_modules/.bin" / named).is_file():  # npx prefers the project's own
            return [str(own), *arguments]
    package = [] if names_a_program else [f"--package={named}"]
    search_path = _output_of([npx, *options, *package, "--", "printenv", "PATH"], named, variables, cwd)
    program = named if names_a_program else _main_program(named, search_path)
    if not (found := shutil.which(program, path=search_path)):
        raise UserError(f"npx found no program to run in {named}. Name one: npx -y --package=PACKAGE PROGRAM")
    return [found, *arguments]


def _main_program(package: str, search_path: str) -> str:
    """As npx chooses it: the package's only program, or else the one that has the package's name."""
    name = re.sub(r"(?<=.)@.*", "", package)
    for modules in (Path(folder).parent for folder in search_path.split(os.pathsep) if folder.endswith("/.bin")):
        if modules.parent.parent.name == "_npx":  # npx made this for the one package, which may be named by a URL
            name = next(iter(json.loads(modules.with_name("package.json").read_bytes())["dependencies"]))
        if (manifest := modules / name / "package.json").is_file():
            programs = json.loads(manifest.read_bytes()).get("bin")
            if isinstance(programs, dict) and len(set(programs.values())) == 1:
                return next(iter(programs))
            break
    return name.rpartition("/")[2]


def _uvx(uvx: list[str], words: list[str], variables: Mapping[str, str], cwd: Path) -> list[str]:
    options, named, arguments = _split("uvx", words, _UVX_TAKES_A_VALUE)
    package = [] if _has_option(options, "--from") else ["--from", named]
    ask = ["python", "-c", "import sys; print(sys.prefix)"]
    compiling = {"UV_COMPILE_BYTECODE": "1"}  # the sandbox cannot write it, so each start would compile anew
    prefix = _output_of([*uvx, *options, *package, *ask], named, {**variables, **compiling}, cwd)
    if not (program := Path(prefix, "bin", re.split(r"[@\[=<>~!]", named)[0])).is_file():
        raise UserError(f"uvx left no program {program.name} for {named}. Name one: uvx --from PACKAGE PROGRAM")
    return [str(program), *arguments]


def _split(runner: str, words: list[str], take_a_value: Collection[str]) -> tuple[list[str], str, list[str]]:
    """The runner's own options, the package or program, and its arguments."""
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in take_a_value else 1
    if at >= len(words):
        raise UserError(f"{runner} is given no package.")
    return [word for word in words[:at] if word != "--"], words[at], words[at + 1 :]


def _has_option(options: list[str], *names: str) -> bool:
    return any(option.partition("=")[0] in names for option in options)


def _output_of(command: list[str], package: str, variables: Mapping[str, str], cwd: Path) -> str:
    """The last line that the command prints."""
    failure = f"{Path(command[0]).name} could not fetch {package}"
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(tied(command), stdin=nothing, stdout=pipe, stderr=pipe, env=variables, cwd=cwd) as process:
        try:
            output, errors = process.communicate(timeout=_FETCH_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise UserError(f"{failure} in {_FETCH_SECONDS} s.") from None
    if process.returncode:
        raise UserError("\n  ".join([f"{failure}:", *errors.decode(errors="replace").strip().splitlines()[-8:]]))
    return os.fsdecode(output).strip().rpartition("\n")[2]
