"""The locks, against each other and against what their packages need but do not declare."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

from nibble.doctor.site import LEAST_GLIBC
from nibble.nvfp4.blackwell import cublas_fault
from nibble.sampling.sglang.flags import VERSION

CHECKOUT = Path(__file__).parents[3]
GPU = CHECKOUT / "environments/sglang/gpu"


def locked(folder):
    packages = tomllib.loads((folder / "uv.lock").read_text())["package"]
    return {package["name"]: package for package in packages}


def versions(folder):
    return {name: package["version"] for name, package in locked(folder).items()}


def test_transformer_engine_has_the_libraries_that_it_loads_with():
    found = versions(CHECKOUT)
    # Another release may need others. `make test-te` shows whether it does.
    assert {found[f"transformer-engine{part}"] for part in ("", "-cu13", "-torch")} == {"2.21.0"}
    assert found["nvidia-cublas"].startswith("13.") and cublas_fault(found["nvidia-cublas"]) is None
    assert Version(found["nvidia-cudnn-cu13"]) >= Version("9.12")


def test_its_build_has_the_headers_of_the_locked_cuda():
    uv = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["uv"]
    needs = uv["extra-build-dependencies"]["transformer-engine-torch"]
    headers = [Version(need.partition("==")[2]) for need in needs if str(need).startswith("nvidia-cuda")]
    runtime = Version(versions(CHECKOUT)["nvidia-cuda-runtime"])
    assert [header.release[:2] for header in headers] == [runtime.release[:2]] * 2
    assert uv["extra-build-variables"]["transformer-engine-torch"]["NVTE_BUILD_USE_NVIDIA_WHEELS"] == "1"


def test_the_tested_sglang_is_the_one_for_gpus():
    tested, served = versions(GPU.with_name("cpu")), versions(GPU)
    assert served["sglang"] == VERSION
    assert all(tested[name] == served[name] for name in ("sglang", "torch", "transformers"))


def test_what_the_lock_leaves_out_is_pinned():
    pinned = set(re.findall(r"^([\w-]+)==", (GPU / "unlocked.txt").read_text(), re.MULTILINE))
    left_out = tomllib.loads((GPU / "pyproject.toml").read_text())["tool"]["uv"]["exclude-dependencies"]
    assert pinned == set(left_out) - {"outlines"} and not pinned & set(locked(GPU))


def test_the_stated_glibc_is_what_the_locked_wheels_need():
    def needed(package):
        tags = re.findall(r"manylinux_(\d+)_(\d+)_x86_64", str(package.get("wheels")))
        return min(((int(major), int(minor)) for major, minor in tags), default=(0, 0))

    assert max(map(needed, locked(GPU).values())) == LEAST_GLIBC
    assert "least_glibc={}.{} ".format(*LEAST_GLIBC) in (GPU / "install").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="the installer is for Linux")
@pytest.mark.parametrize(("glibc", "status"), [("2.28", 2), ("2.4", 2), ("2.34", 7), ("2.40", 7)])
def test_an_old_glibc_is_refused_before_any_download(tmp_path, glibc, status):
    for name, text in {"getconf": f"echo glibc {glibc}", "uv": '[ "$1" = --version ] || exit 7'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    done = subprocess.run([GPU / "install"], env=env, capture_output=True, text=True)
    assert done.returncode == status and (f"has glibc {glibc}" in done.stderr) == (status == 2)


FLASHINFER = """
import os, pathlib
def download_artifacts():
    folder = pathlib.Path(os.environ["FLASHINFER_CUBIN_DIR"])
    folder.mkdir(exist_ok=True)
    if os.environ["NETWORK"] == "down":
        raise RuntimeError("Failed to download cubins")
"""


def test_cubins_count_as_fetched_only_once_all_have_come(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    [packages] = tmp_path.glob("lib/python*/site-packages")
    for name, text in {
        "flashinfer/artifacts.py": FLASHINFER,
        "flashinfer_python-0.7.7.dist-info/METADATA": "Name: flashinfer-python\nVersion: 0.7.7\n",
    }.items():
        (packages / name).parent.mkdir()
        (packages / name).write_text(text)

    def fetch(network):
        env = {"NETWORK": network, "FLASHINFER_CUBIN_DIR": str(tmp_path / "the user's")}
        return subprocess.run([tmp_path / "bin/python", GPU / "fetch_cubins.py"], env=env).returncode

    assert fetch("down") == 2 and not (tmp_path / "cubins.version").exists()
    assert fetch("up") == 0 and (tmp_path / "cubins.version").read_text() == "0.7.7"
    assert fetch("down") == 0 and not (tmp_path / "the user's").exists()
