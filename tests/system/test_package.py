"""A project of its own uses the library in each of the three ways."""

import os
import re
import subprocess

import pytest

from stint_job import BUILD, ROOT


def cmake(*arguments):
    return subprocess.run(["cmake", *arguments], capture_output=True, text=True, check=False)


def configure(build, way, *more):
    return cmake("-S", ROOT / "tests/package", "-B", build, "-GNinja", f"-DWAY={way}", *more)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Moved after the install, as an unpacked archive is."""
    root = tmp_path_factory.mktemp("installed")
    assert cmake("--install", BUILD, "--prefix", root / "old").returncode == 0
    return f"-DCMAKE_PREFIX_PATH={(root / 'old').rename(root / 'new')}"


@pytest.mark.parametrize(
    ("way", "target"),
    [("find_package", "compiled"), ("add_subdirectory", "stint"), ("FetchContent", "stint")],
)
def test_the_minimal_example_builds_and_trains(tmp_path, installed, way, target):
    without_curl = "-DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON"
    configured = configure(tmp_path, way, installed, f"-DLINK={target}", without_curl)
    assert configured.returncode == 0, configured.stderr
    built = cmake("--build", tmp_path)
    assert built.returncode == 0, built.stdout
    variables = os.environ | {"STINT_RUN_DIR": str(tmp_path / "run")}
    assert subprocess.check_output([tmp_path / "user"], env=variables) == b"y = 3x + 1\n"
    assert not list(tmp_path.rglob("train_gpt*"))


@pytest.mark.parametrize("way", ["find_package", "add_subdirectory"])
@pytest.mark.parametrize(
    ("component", "hidden", "words"),
    [
        ("", "fmt", "stint needs fmt 9 or later (Debian: libfmt-dev)"),
        ("nccl", "CUDAToolkit", "nccl component needs the CUDA toolkit"),
        ("etcd", "CURL", "etcd component needs libcurl"),
        ("s3", "pugixml", "s3 component needs pugixml"),
        ("kubernetes", "CURL", "kubernetes component needs libcurl"),
        ("topology_files", "yaml-cpp", "topology_files component needs yaml-cpp"),
        ("gloo", "nothing", "no component 'gloo'"),
    ],
)
def test_what_is_missing_is_named_at_configure_time(
    tmp_path, installed, way, component, hidden, words
):
    flags = [f"-DSTINT_COMPONENTS={component}", f"-DCMAKE_DISABLE_FIND_PACKAGE_{hidden}=ON"]
    configured = configure(tmp_path, way, installed, *flags)
    assert configured.returncode != 0
    assert words in " ".join(configured.stderr.split())


def test_the_etcd_component_works_inline_and_compiled(tmp_path, installed):
    flags = ["-DSTINT_COMPONENTS=etcd", "-DLINK=compiled"]
    configured = configure(tmp_path, "find_package", installed, *flags)
    assert configured.returncode == 0, configured.stderr
    built = cmake("--build", tmp_path, "-t", "etcd_with_stint", "etcd_with_compiled")
    assert built.returncode == 0, built.stdout
    for form, linkage in [("stint", "W"), ("compiled", "T")]:
        program = tmp_path / f"etcd_with_{form}"
        assert subprocess.check_output([program]) == b"etcd://localhost:2379/job/key"
        symbols = subprocess.check_output(["nm", "--demangle", program], text=True)
        assert f" {linkage} stint::etcd_store::locate" in symbols
    others = subprocess.check_output(["ninja", "-C", tmp_path, "-t", "commands", "user"], text=True)
    assert "libcurl" not in others


needs_cuda = pytest.mark.skipif(
    not (BUILD / "bin/minimal_nccl").exists(), reason="CUDA is not installed"
)


@needs_cuda
def test_the_nccl_component_is_found(tmp_path, installed):
    flags = ["-DSTINT_COMPONENTS=nccl", "-DLINK=nccl"]
    assert configure(tmp_path, "find_package", installed, *flags).returncode == 0


@needs_cuda
@pytest.mark.parametrize("program", ["train_gpt_cuda", "gpu_tests_cuda"])
def test_the_kernels_are_built_for_hopper_gb200_and_gb300(program):
    if "103" not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True):
        pytest.skip("this toolkit is too old for GB300")
    built = (BUILD / "bin" / program).read_bytes()
    assert set(re.findall(rb"-arch (sm_\d+)", built)) == {b"sm_90", b"sm_100", b"sm_103"}
