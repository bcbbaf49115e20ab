"""Packs built programs, their libraries, this interpreter and pytest. bench/make-kit calls it."""

import argparse
import importlib
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 48 << 20

PROJECT_FILES = [
    *("LICENSE", "pyproject.toml", "docs/**/*.md", "bench/**/*.py", "tests/conftest.py"),
    *("tests/gpu/*.py", "tests/system/**/*.py", "tests/topology/superchip.*.xml"),
    "examples/pytorch/*.py",
]
NAMES_IN_KIT = {
    "stint_tool": "stint",
    "train_gpt_portable": "train_gpt",
    "train_moe_portable": "train_moe",
}
NVIDIA_LIBRARY = re.compile(r"lib(cuda|cublas|cudnn|nccl|nv)")
# `run` puts these folders on the loader's path only if the host's own libraries will not do.
FALLBACKS = {"libstdc++": "c++", "libgcc_s": "c++", "libexpat": "expat"}
# Of the libraries that the programs have compiled in, for their licences.
HEADERS = ["boost/asio.hpp", "CLI/CLI.hpp", "doctest/doctest.h", "nlohmann/json.hpp"]
# Parts of the standard library that are large, are the builder's own, or need further libraries.
LEFT_OUT = shutil.ignore_patterns(
    *("__pycache__", "config-*", "sitecustomize.py", "test", "ensurepip", "idlelib", "lib2to3"),
    *("pydoc_data", "tkinter", "_crypt.*", "_curses*", "_dbm.*", "_gdbm.*", "_sqlite3.*"),
    *("_test*", "_tkinter.*", "_uuid.*", "nis.*", "readline.*"),
)


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=LEFT_OUT)
    else:
        shutil.copy(source, target)


def packages_of(files: Iterable[Path]) -> set[str]:
    """The Debian packages that own the files. dpkg knows some by a path without /usr."""
    patterns = ["*" + str(each.resolve()).removeprefix("/usr") for each in files]
    return {line.partition(":")[0] for line in output("dpkg", "--search", *patterns).splitlines()}


def libraries_of(binaries: Iterable[Path]) -> dict[str, Path]:
    """All that the loader maps for the binaries, by soname, but for glibc's."""
    glibc = {Path(each).name for each in output("dpkg", "--listfiles", "libc6").splitlines()}
    found = dict(re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", output("ldd", *binaries), re.M))
    return {name: Path(path) for name, path in found.items() if name not in glibc}


def modules_of_pytest() -> set[Path]:
    """pytest and what it imports from outside the standard library, as files and folders."""
    before = set(sys.modules)
    importlib.import_module("pytest")
    names = {each.partition(".")[0] for each in set(sys.modules) - before} - sys.stdlib_module_names
    files = (Path(file) for name in names if (file := getattr(sys.modules[name], "__file__", None)))
    return {each.parent if each.name == "__init__.py" else each for each in files}


class Kit:
    """The folder that becomes the archive."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.binaries: list[Path] = []  # Those whose libraries it needs.
        self.third_party = [Path("/usr/include", each) for each in HEADERS]

    def add_project_files(self) -> None:
        for pattern in PROJECT_FILES:
            for file in ROOT.glob(pattern):
                copy(file, self.folder / file.relative_to(ROOT))
        copy(ROOT / "bench/kit/run", self.folder / "run")

    def add_program(self, source: Path, name: str) -> None:
        """An RPATH, unlike a RUNPATH, also serves the libraries' own needs, and comes before a
        host's LD_LIBRARY_PATH. The host's programs never see the kit's libraries."""
        target = self.folder / "bin" / name
        copy(source, target)
        output("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", target)
        self.binaries.append(source)

    def add_python(self) -> None:
        standard = Path(sysconfig.get_path("stdlib"))
        extensions = standard / "lib-dynload"
        self.add_program(Path(sys.executable), "python3")
        copy(standard, self.folder / "python")
        for each in (self.folder / "python" / extensions.name).iterdir():
            self.binaries.append(extensions / each.name)
        modules = modules_of_pytest()
        for each in modules:
            copy(each, self.folder / "python" / each.name)
        self.third_party += [Path(sys.executable), standard / "os.py", *modules]
        # With this file, the interpreter ignores the host's PYTHONHOME and PYTHONPATH.
        (self.folder / "bin/python3._pth").write_text(
            f"../bench\n../python\n../python/{extensions.name}\n"
        )

    def add_package(self, source: Path) -> None:
        """stint's Python package, for the host's own interpreter and PyTorch."""
        copy(source, self.folder / "package/stint")
        for module in source.glob("*.so"):
            target = self.folder / "package/stint" / module.name
            output("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../../lib", target)
            self.binaries.append(module)

    def add_libraries(self, build: Path) -> None:
        for name, path in libraries_of(self.binaries).items():
            if NVIDIA_LIBRARY.match(name):
                continue
            target = self.folder / "lib" / FALLBACKS.get(name.partition(".")[0], "") / name
            copy(path, target)
            output("patchelf", "--remove-rpath", target)
            if not path.is_relative_to(build):
                self.third_party.append(path)

    def add_licences(self) -> None:
        folder = self.folder / "licences"
        packages = sorted(packages_of(self.third_party))
        for each in packages:
            copy(Path("/usr/share/doc", each, "copyright"), folder / each)
        copy(Path("/usr/share/common-licenses"), folder / "common-licenses")
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
        row = "${Package}: ${source:Package} ${source:Version}\n"
        (folder / "SOURCES").write_text(
            f"The kit holds files of these packages of {system}.\n"
            "Each is followed by its source package, which `apt-get source` fetches.\n\n"
            + output("dpkg-query", "--show", "--showformat", row, *packages)
        )

    def add_manifest(self) -> None:
        describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        needed = set(output("patchelf", "--print-needed", *self.folder.glob("bin/*_cuda")).split())
        manifest = {
            "commit": output(*describe).strip() if (ROOT / ".git").exists() else "unknown",
            "built_on": platform.freedesktop_os_release()["PRETTY_NAME"],
            "nvidia_libraries": sorted(filter(NVIDIA_LIBRARY.match, needed)),
        }
        (self.folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


def compress(folder: Path, archive: Path, most_bytes: int = MOST_BYTES) -> None:
    """Writes no archive that is too large. The dictionary spans programs, which share most code."""
    draft = folder.with_name("draft.tar.xz")
    subprocess.run(
        [
            *("tar", "--create", "--sort=name", "--owner=0", "--group=0", "--mode=u+w,go-w,a+rX"),
            *("--use-compress-program=xz --threads=0 --lzma2=preset=1,dict=16MiB", "--file", draft),
            *("--directory", folder.parent, folder.name),
        ],
        check=True,
    )
    size = draft.stat().st_size
    if size > most_bytes:
        sys.exit(f"error: the kit would take {size} bytes, and the most is {most_bytes}")
    shutil.move(draft, archive)
    print(f"{archive}: {size / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("build", type=Path)
    parser.add_argument("targets", nargs="+")
    given = parser.parse_args()
    build = given.build.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        kit = Kit(Path(scratch, "stint-kit"))
        kit.add_project_files()
        for target in given.targets:
            file = "stint" if target == "stint_tool" else target
            kit.add_program(build / "bin" / file, NAMES_IN_KIT.get(target, target))
        copy(build / "nvml/current/libnvidia-ml.so.1", kit.folder / "lib/libnvml_double.so")
        kit.add_python()
        if (build / "package/stint").is_dir():
            kit.add_package(build / "package/stint")
        kit.add_libraries(build)
        kit.add_licences()
        kit.add_manifest()
        compress(kit.folder, given.archive)


if __name__ == "__main__":
    main()
