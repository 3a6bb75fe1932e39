"""Building the images and running containers, with Docker or else podman."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

from support.cases import ROOT
from support.servers import copy_project

WORK = ROOT / "build" / "deploy"
_PUBLIC_BASE = "docker.io/library/python:3.12-slim"
_LOCAL_BASE = "localhost/opwire-test-base:bookworm"
# crun refuses hybrid cgroups, and podman's default asks for more files than many hosts allow.
_PODMAN_SETTINGS = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
"""


@functools.cache
def engine():
    probe = ["docker", "info"]
    if shutil.which("docker") and not subprocess.run(probe, capture_output=True).returncode:
        return "docker"
    assert shutil.which("podman"), "These tests need Docker or podman."
    if shutil.which("runc") and "CONTAINERS_CONF" not in os.environ:
        WORK.mkdir(parents=True, exist_ok=True)
        (WORK / "containers.conf").write_text(_PODMAN_SETTINGS)
        os.environ["CONTAINERS_CONF"] = str(WORK / "containers.conf")
    return "podman"


def _run(command, check=True, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def docker(*words, **options):
    return _run([engine(), *words], **options)


def compose(*words, **options):
    is_docker = engine() == "docker"
    program = (
        ["docker", "compose"] if is_docker else [Path(sys.executable).parent / "podman-compose"]
    )
    return _run([*program, *words], **options)


@functools.cache
def base_image():
    """$BASE, or if possible one made from Debian's packages, which needs no registry."""
    if os.environ.get("BASE") or not (shutil.which("mmdebstrap") and os.geteuid() == 0):
        return os.environ.get("BASE") or _PUBLIC_BASE
    if docker("image", "inspect", _LOCAL_BASE, check=False).returncode:
        WORK.mkdir(parents=True, exist_ok=True)
        archive = WORK / "base.tar"
        _run(["mmdebstrap", "--variant=apt", "--include=python3,python3-venv", "bookworm", archive])
        docker("import", "--change", "ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", archive, _LOCAL_BASE)
        archive.unlink()
    return _LOCAL_BASE


def _wheels(extra):
    """A folder with all that the build installs, so that it needs no network."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    for name in extra.split(","):
        needed += settings["project"]["optional-dependencies"].get(name, [])
    ask = "import platform; print(platform.python_version())"
    version = docker(
        "run", "--rm", "--network=none", base_image(), "python3", "-c", ask
    ).stdout.strip()
    folder = WORK / f"wheels-{hashlib.sha256(repr((version, needed)).encode()).hexdigest()[:12]}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        flags = ["--only-binary=:all:", f"--python-version={version}", f"--dest={partial}"]
        _run([sys.executable, "-m", "pip", "download", *flags, *needed])
        partial.rename(folder)
    return folder


@contextmanager
def built(scratch, extra="", **arguments):
    """The real Dockerfile's image, from a copy of the working tree."""
    project = copy_project(scratch)
    tag = f"localhost/opwire-test:{extra.replace(',', '-') or 'cpu'}-{os.getpid()}"
    shutil.copytree(_wheels(extra), project / "docker/wheels", dirs_exist_ok=True)
    arguments |= {"BASE": base_image(), "EXTRA": extra, "PIP_NO_INDEX": "1"}
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    if engine() == "podman":
        flags += ["--format=docker", "--layers=false"]  # Its own format drops the health check.
    docker(
        "build", "--network=none", *flags, "-f", "docker/Dockerfile", "-t", tag, ".", cwd=project
    )
    shutil.rmtree(project)
    try:
        yield tag
    finally:
        docker("rmi", "--force", tag, check=False)


class Container:
    def __init__(self, name):
        self.name = name

    def address(self, port=50051):
        return docker("port", self.name, port).stdout.split()[0]

    def inspect(self, template):
        return docker("inspect", "--format", template, self.name).stdout.strip()

    def execute(self, *command, **options):
        return docker("exec", self.name, *command, **options)

    def passes_health_check(self):
        """The image's own check. Without systemd, podman runs it only when asked."""
        if engine() == "podman":
            return not docker("healthcheck", "run", self.name, check=False).returncode
        return self.inspect("{{.State.Health.Status}}") == "healthy"

    def logs(self):
        result = docker("logs", self.name)
        return result.stdout + result.stderr


@contextmanager
def running(image, *flags, **variables):
    """As locked down as can be: nothing is writable but the default /dev/shm."""
    locked = ["--read-only", "--cap-drop=all", "--security-opt=no-new-privileges"]
    locked += ["--read-only-tmpfs=false"] if engine() == "podman" else []
    ports = ["--publish=127.0.0.1::50051", "--publish=127.0.0.1::9464"]
    settings = [f"--env={name}={value}" for name, value in variables.items()]
    checks = ["--health-interval=1s", "--health-retries=1"] if engine() == "docker" else []
    name = docker("run", "--detach", *locked, *ports, *checks, *settings, *flags, image).stdout
    try:
        yield Container(name.strip())
    finally:
        docker("kill", name.strip(), check=False)
        docker("rm", "--force", name.strip())
