# shellcheck shell=bash
# Shared by the run scripts, which call it from the root of the repository.

build_dir=${STINT_BUILD_DIR:-$PWD/build}
# shellcheck disable=SC2034
debian_mirror=${STINT_DEBIAN_MIRROR:-http://deb.debian.org/debian}
cache_dir=${XDG_CACHE_HOME:-$HOME/.cache}/stint

# Installs those of the named Debian packages that are not there yet.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian; assuming that the equivalents of these are installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_mpi() { [[ -n ${STINT_SKIP_BUILD:-} ]] || install_packages libopenmpi-dev openmpi-bin; }

# Builds the named targets, or all of them.
build() {
  [[ -z ${STINT_SKIP_BUILD:-} ]] || return 0
  local boost=libboost1.81-dev
  # Boost's packages exclude each other, so one that is there already stays.
  [[ ! -e /usr/include/boost/asio.hpp ]] || boost=
  install_packages g++ cmake make ninja-build ccache git pkgconf $boost libssl-dev libfmt-dev \
    nlohmann-json3-dev libxxhash-dev libcli11-dev libopenblas-serial-dev doctest-dev \
    libcurl4-openssl-dev libhwloc-dev libibverbs-dev libpugixml-dev libyaml-cpp-dev \
    python3-pytest python3-cryptography python3-yaml jq openssl ca-certificates iproute2 nftables
  # It is configured each time, since MPI or PyTorch may have been installed meanwhile.
  local wheel=("$cache_dir"/peers/lib/*/site-packages/torch)
  local python=$cache_dir/peers/bin/python
  "$python" -c 'import nanobind' 2>/dev/null || python=
  cmake -S . -B "$build_dir" -G Ninja --log-level=WARNING -DSTINT_PYTHON="$python" \
    -DLIBTORCH_ROOT="${LIBTORCH_ROOT:-${wheel[0]}}" >/dev/null
  cmake --build "$build_dir" --parallel "$(nproc)" --target "${@:-all}"
}

# Installs Python packages into a virtual environment of that name, outside the tree, and sets
# venv_bin to its programs.
install_python_packages() {
  local venv=$cache_dir/$1
  shift
  venv_bin=$venv/bin
  install_packages python3-venv
  [[ -x $venv_bin/pip ]] || python3 -m venv "$venv"
  "$venv_bin/python" -m pip install --quiet "$@"
}

# PyTorch is what the Python package is for, the peer in the benchmarks, and some tests' reference.
install_pytorch() {
  install_packages python3-dev
  install_python_packages peers 'torch>=2.16' numpy safetensors 'transformers>=4.56' nanobind \
    pytest
}

# What the exports are tried with. Their tests are skipped without it.
install_viewers() {
  install_packages chromium
  install_python_packages viewers 'wandb>=0.19' 'marimo>=0.14' matplotlib
}

# The published GPT-2, for one test, which is skipped without it.
fetch_gpt2() {
  local folder=$cache_dir/gpt2
  [[ -e $folder/model.safetensors ]] ||
    "$venv_bin/hf" download --quiet --local-dir "$folder" openai-community/gpt2 \
      config.json merges.txt vocab.json tokenizer.json model.safetensors ||
    echo "GPT-2 could not be downloaded." >&2
}
