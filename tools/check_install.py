"""Installs jaxkern as a user would, in clean environments outside the source folder.

It builds the sdist, and from that one wheel for every GPU architecture. That wheel then runs the
tests on the oldest and the newest jax. The stable ABI and the newest jax both need Python 3.12.
Last, it installs the libraries that `accelerate` has adapters for, and tests those.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_JAX = "jax==0.10.2"
# `make test` runs every test on its own build. These check the wheel's handlers and headers.
BUILD_TESTS = (
    "tests/custom/test_user_kernels.py",
    "tests/primitive/test_selection.py",
    "tests/primitive/test_templates.py",
)
DTYPE_TESTS = "tests/primitive/test_edge_cases.py", "-k", "test_dtype"
# These depend most on JAX's behaviour, so they run on the newest version. None of them needs Flax,
# which may not support that yet.
JAX_TESTS = (
    "tests/fuse",
    "tests/ops/solve/test_fixed_point.py",
    "tests/primitive/test_compat.py",
    "tests/primitive/test_integration.py",
    "tests/primitive/test_pairwise.py",
    "tests/primitive/test_sharding.py",
    "tests/primitive/test_transforms.py",
)
TRAINING = "--steps=3 --width=64 --layers=1 --vocabulary=256 --length=16"
OWN_KERNEL = """
import jaxkern as jk
assert jk.elementwise("__device__ float f(float x) { return 2 * x; }", "f")(4.0) == 8
"""


def recent_python() -> str:
    names = (shutil.which(f"python3.{minor}") for minor in range(12, 20))
    pyenv = sorted(Path.home().glob(".pyenv/versions/3.1[2-9]*/bin/python"))
    for python in (sys.executable, *filter(None, names), *map(str, pyenv)):
        check = [python, "-c", "import sys; assert sys.version_info >= (3, 12)"]
        if subprocess.run(check, capture_output=True).returncode == 0:
            return python
    sys.exit("this check needs Python 3.12 or later")


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        subprocess.run([recent_python(), "-m", "venv", folder / "venv"], check=True)
        for part in "tests", "examples", "tools", "docs", "ffi":
            shutil.copytree(ROOT / part, folder / part)
        for name in "pyproject.toml", "README.md":
            shutil.copy(ROOT / name, folder)

    def python(self, *arguments: str | Path, **variables: str) -> None:
        print("+ python", *arguments, flush=True)
        command = [self.folder / "venv/bin/python", *arguments]
        subprocess.run(command, cwd=self.folder, env=os.environ | variables, check=True)

    def install(self, *requirements: str, **variables: str) -> None:
        self.python("-m", "pip", "install", "-q", *requirements, **variables)

    def use(self) -> None:
        self.python("-m", "jaxkern", "info")
        self.python("-c", OWN_KERNEL)
        self.python("-m", "jaxkern", "bench", "rms_norm fwd")

    def train(self) -> None:
        self.python("examples/train_lm.py", *TRAINING.split())

    def test(self, *selection: str) -> None:
        self.python("-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", *selection)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install HEAD by its git URL instead")
    parser.add_argument("--all", action="store_true", help="run the whole suite, on two versions")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        user = Environment(Path(name))
        if args.git:
            url = ROOT.as_uri().replace("://", "://localhost")  # An older pip needs a host.
            user.install(f"jaxkern[examples] @ git+{url}", JAXKERN_CUDA="OFF")
            user.use()
            return user.train()

        built = ROOT / "build/dist"
        shutil.rmtree(built, ignore_errors=True)
        user.install("build")
        every = {"JAXKERN_CUDA": "ON", "JAXKERN_CUDA_ARCHITECTURES": "80-real;90"}
        user.python("-m", "build", "--outdir", built, ROOT, **every)
        (wheel,) = built.glob("*-abi3-*.whl")
        if "jaxkern/py.typed" not in zipfile.ZipFile(wheel).namelist():
            sys.exit("the wheel lacks py.typed")

        user.install(f"{wheel}[test,cuda13]", OLDEST_JAX)
        user.use()
        user.train()
        user.test(*(["tests"] if args.all else BUILD_TESTS))
        user.test(*DTYPE_TESTS)
        if args.all:
            user.install("--upgrade", "--upgrade-strategy=eager", f"{wheel}[test,cuda13]")
            user.test("tests")
        user.install("--upgrade", "jax")
        user.use()
        user.test(*BUILD_TESTS, *JAX_TESTS)
        user.install("-r", "tests/libraries/requirements.txt")
        user.install("--no-deps", "-r", "tests/libraries/libraries.txt")
        user.test("tests/libraries")


if __name__ == "__main__":
    main()
