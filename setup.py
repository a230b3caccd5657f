"""Runs the CMake build of the native libraries. Package metadata is in pyproject.toml."""

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def run(self) -> None:
        package_directory = Path(self.get_ext_fullpath("daod._C")).resolve().parent
        build_directory = ROOT / "build" / "native"
        # Prefer the tools in this interpreter's environment, which need not be activated.
        cmake, ninja = (
            shutil.which(tool, path=Path(sys.executable).parent) or shutil.which(tool) or tool
            for tool in ("cmake", "ninja")
        )
        # Reconfigure to detect a new nvcc or torch. Up-to-date object files are kept.
        (build_directory / "CMakeCache.txt").unlink(missing_ok=True)
        options = [
            f"-DCMAKE_MAKE_PROGRAM={ninja}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DDAOD_OUTPUT_DIR={package_directory}",
        ]
        subprocess.run([cmake, "-GNinja", "-S", ROOT, "-B", build_directory, *options], check=True)
        subprocess.run([cmake, "--build", build_directory], check=True)


setup(
    packages=[*find_packages(include=["daod", "daod.*"]), "daod_cli"],
    ext_modules=[Extension("daod._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
