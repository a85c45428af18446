"""cmake/fetch.cmake, in a project of one dependency whose release is a local file."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

FETCH = Path(__file__).parents[2] / "cmake/fetch.cmake"
# The Makefile installs CMake beside Python if the system's is too old.
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")

pytestmark = pytest.mark.skipif(CMAKE is None, reason="there is no CMake")


@pytest.fixture
def release(tmp_path):
    source = tmp_path / "tiny-1.0"
    (source / "include").mkdir(parents=True)
    (source / "include/tiny.h").write_text("// tiny\n")
    (source / "CMakeLists.txt").write_text('message(FATAL_ERROR "only its headers are wanted")\n')
    path = tmp_path / "tiny-1.0.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.add(source, source.name)
    return path


def sha256_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def configure(release, sha256):
    """Gives CMake's exit status, its output on one line, and whether it turned to apt-get."""
    project = release.parent
    (project / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user LANGUAGES NONE)
        include("{FETCH}")
        samebits_locate(tiny HEADER tiny.h SUBDIRECTORY include DEBIAN libtiny-dev
                        URL "file://{release}" SHA256 {sha256})
        file(READ "${{tiny_HEADERS}}/tiny.h" header)
    """)
    apt_get = project / "apt-get"
    apt_get.write_text('#!/bin/sh\ntouch "$0.called"\nexit 1\n')
    apt_get.chmod(0o755)
    result = subprocess.run(
        [CMAKE, "-S", project, "-B", project / "build", f"-DSAMEBITS_APT_GET={apt_get}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    return result.returncode, " ".join(result.stdout.split()), (project / "apt-get.called").exists()


def test_release_with_the_right_hash_is_unpacked(release):
    status, output, used_apt = configure(release, sha256_of(release))
    assert status == 0, output
    assert not used_apt


def test_wrong_hash_is_an_error_every_time(release):
    for _ in range(2):
        status, output, used_apt = configure(release, "0" * 64)
        assert status != 0
        assert sha256_of(release) in output
        assert not used_apt
    assert not list((release.parent / "build").rglob("tiny.h"))


def test_changed_hash_is_checked_in_an_existing_build(release):
    assert configure(release, sha256_of(release))[0] == 0
    assert configure(release, "0" * 64)[0] != 0


def test_unreachable_release_is_reported_and_sought_in_debian(tmp_path):
    status, output, used_apt = configure(tmp_path / "missing.tar.gz", "0" * 64)
    assert status != 0
    assert used_apt
    assert "Cannot reach file://" in output
    assert "Install it (on Debian and Ubuntu: libtiny-dev)" in output
