"""A project outside the checkout uses the library in each of the three ways."""

import re
import shutil
import subprocess

import pytest

from stint_job import BUILD, ROOT
from support import each_step_once, run_to_end, stint


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """Holds a git repository of the library, its unpacked archive, and the user's project."""
    root = tmp_path_factory.mktemp("outside")
    source = root / "stint"
    for folder in ("cmake", "docs", "include", "src"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("CMakeLists.txt", "CMakePresets.json", "LICENSE", "README.md"):
        shutil.copy(ROOT / file, source)
    run("git", "init", "-qb", "main", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "All", cwd=source)
    run("cmake", "--workflow", "--preset", "archive", cwd=source)
    version = stint("--version").stdout.split()[-1]
    shutil.unpack_archive(source / f"build-library/stint-{version}.tar.gz", root)
    shutil.rmtree(source / "build-library")
    (root / f"stint-{version}").rename(root / "unpacked")
    shutil.copytree(ROOT / "tests/package", root / "project")
    return root


def configuring(outside, build, way, *more):
    places = [f"-DCMAKE_PREFIX_PATH={outside}/unpacked", f"-DSOURCE={outside}/stint"]
    return [
        "cmake",
        "-S",
        outside / "project",
        "-B",
        build,
        "-GNinja",
        f"-DWAY={way}",
        *places,
        *more,
    ]


def assert_trains_through_a_kill(build):
    job = run_to_end(build / "run", "-n 3", str(build / "trainer"))
    assert "the mean is 49.5\n" in job.output
    assert [len(each["culprits"]) for each in job.events("fault")] == [1]
    assert each_step_once(job.run_dir, 200)


@pytest.mark.parametrize("as_one_unit", [True, pytest.param(False, marks=pytest.mark.by_hand)])
def test_the_archive_serves_inline_and_compiled(tmp_path, outside, as_one_unit):
    flags = ["-DSTINT_COMPONENTS=etcd", "-DLINK=compiled", f"-DCMAKE_UNITY_BUILD={as_one_unit}"]
    run(*configuring(outside, tmp_path, "find_package", *flags))
    run("cmake", "--build", tmp_path, "-j2")
    assert_trains_through_a_kill(tmp_path)
    for form, linkage in [("stint", "W"), ("compiled", "T")]:
        program = tmp_path / f"etcd_with_{form}"
        assert run(program) == "etcd://localhost:2379/job/key"
        assert f" {linkage} stint::etcd_store::etcd_store(" in run("nm", "--demangle", program)
    commands = run("ninja", "-C", tmp_path, "-t", "commands", "trainer")
    assert "libcurl" not in commands
    assert not re.search(rf"(\s|-I){re.escape(str(ROOT))}/", commands)


def test_fetch_content_serves_the_headers_alone(tmp_path, outside):
    without_curl = "-DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON"
    run(*configuring(outside, tmp_path, "FetchContent", "-DLINK=stint", without_curl))
    run("cmake", "--build", tmp_path)
    assert_trains_through_a_kill(tmp_path)
    assert not list(tmp_path.rglob("*.a"))


def test_a_subdirectory_serves_too(tmp_path, outside):
    flags = ["-DSTINT_COMPONENTS=etcd", "-DLINK=stint"]
    run(*configuring(outside, tmp_path, "add_subdirectory", *flags))
    run("cmake", "--build", tmp_path, "-t", "etcd_with_stint")
    assert run(tmp_path / "etcd_with_stint") == "etcd://localhost:2379/job/key"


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
    tmp_path, outside, way, component, hidden, words
):
    flags = [f"-DSTINT_COMPONENTS={component}", f"-DCMAKE_DISABLE_FIND_PACKAGE_{hidden}=ON"]
    command = configuring(outside, tmp_path, way, *flags)
    configured = subprocess.run(command, capture_output=True, text=True, check=False)
    assert configured.returncode != 0
    assert words in " ".join(configured.stderr.split())


needs_cuda = pytest.mark.skipif(
    not (BUILD / "bin/minimal_nccl").exists(), reason="CUDA is not installed"
)


@needs_cuda
def test_the_nccl_component_is_found(tmp_path, outside):
    flags = ["-DSTINT_COMPONENTS=nccl", "-DLINK=nccl"]
    run(*configuring(outside, tmp_path, "find_package", *flags))
    assert "libnccl" in run("ninja", "-C", tmp_path, "-t", "commands", "trainer")


@needs_cuda
@pytest.mark.parametrize("program", ["train_gpt_cuda", "gpu_tests_cuda"])
def test_the_kernels_are_built_for_hopper_gb200_and_gb300(program):
    if "103" not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True):
        pytest.skip("this toolkit is too old for GB300")
    built = (BUILD / "bin" / program).read_bytes()
    assert set(re.findall(rb"-arch (sm_\d+)", built)) == {b"sm_90", b"sm_100", b"sm_103"}
