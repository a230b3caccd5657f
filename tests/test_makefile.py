"""The commands that the Makefile would run in a fresh clone, with fake Python interpreters."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# A pyenv shim fails where .python-version names a version that is not installed.
PYENV_SHIM = '[ -f .python-version ] && exit 127\necho "$0"'
INTERPRETER = 'echo "$0"'
MISSING_VERSION = "exit 127"


@pytest.fixture
def run_make(tmp_path):
    """A function that runs `make --dry-run`, with `scripts` as the only Pythons on PATH."""
    clone, bin_directory = tmp_path / "clone", tmp_path / "bin"
    (clone / "csrc").mkdir(parents=True)
    bin_directory.mkdir()
    for name in ("Makefile", ".python-version", "pyproject.toml", "setup.py", "CMakeLists.txt"):
        shutil.copy(ROOT / name, clone)
    for tool in ("make", "cat", "find"):
        (bin_directory / tool).symlink_to(shutil.which(tool))

    def run_target(target, scripts):
        for name, script in scripts.items():
            (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (bin_directory / name).chmod(0o755)
        return subprocess.run(
            ["make", "--dry-run", target],
            cwd=clone,
            env={"PATH": str(bin_directory)},
            capture_output=True,
            text=True,
            check=False,
        )

    return run_target


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        (dict.fromkeys(["python3", "python3.14", "python3.15"], INTERPRETER), "python3.14"),
        ({"python3": INTERPRETER}, "python3"),
        ({"python3.14": MISSING_VERSION, "python3.15": PYENV_SHIM}, "python3.15"),
    ],
)
def test_virtual_environment_uses_the_oldest_supported_python(run_make, scripts, expected):
    assert f'/bin/{expected}" -m venv .venv' in run_make("install", scripts).stdout


def test_missing_python_is_reported(run_make):
    result = run_make("demo", {})
    assert result.returncode != 0
    assert "needs Python 3.14 or newer" in result.stderr


@pytest.mark.parametrize(
    ("target", "extras"), [("demo", []), ("test", ["test"]), ("lint", ["dev"])]
)
def test_target_installs_only_the_extras_that_it_needs(run_make, target, extras):
    commands = run_make(target, {"python3": INTERPRETER}).stdout
    assert "pip install --no-build-isolation -e .\n" in commands
    assert [extra for extra in ("test", "dev") if f".[{extra}]" in commands] == extras
