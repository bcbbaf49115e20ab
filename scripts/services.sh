# shellcheck shell=bash
# Installs the real servers and simulators that the tests start, outside the tree.
# shellcheck source=scripts/common.sh
source scripts/common.sh

# Unpacks the Debian packages that follow into a folder. NAME^ stands for what NAME depends on.
unpack_packages() {
  local folder=$1 package packages=()
  local apt=(-qq -o Dir::State::Lists="$folder/lists" -o Dir::Cache="$folder"
    -o APT::Sandbox::User="$(id -un)")
  mkdir -p "$folder/lists/partial"
  apt-get "${apt[@]}" update
  for package in "${@:2}"; do
    [[ $package != *^ ]] ||
      package=$(apt-cache "${apt[@]}" depends "${package%^}" | awk '$1 == "Depends:" { print $2 }')
    packages+=("$package")
  done
  (cd "$folder" && apt-get "${apt[@]}" download "${packages[@]}")
  for package in "$folder"/*.deb; do dpkg -x "$package" "$folder"; done
  rm -r "$folder/lists" "$folder"/*.deb
}

# Unpacks Debian's etcd outside the tree, for the tests. Installing it would start a daemon.
unpack_etcd() {
  local folder=$cache_dir/etcd
  ! command -v etcd >/dev/null && [[ ! -x $folder/usr/bin/etcd ]] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian; the tests need etcd 3.4 or later on the PATH." >&2
    return
  fi
  unpack_packages "$folder" etcd-server
}

# Slurm and Prometheus are unpacked for the same reason.
unpack_daemons() {
  local folder=$cache_dir/daemons
  [[ ! -x $folder/usr/sbin/slurmd ]] && command -v apt-get >/dev/null || return 0
  install_packages libdbus-1-3 libjson-c5 liblua5.1-0 liblz4-1 libnuma1 libpam0g libreadline8 \
    libyaml-0-2 libmunge2
  unpack_packages "$folder" munge prometheus slurm-client slurm-wlm-basic-plugins slurmctld slurmd
}

# Debian 13's Slurm, which has blocks and segments, with its own C library.
unpack_newer_slurm() {
  local folder=$cache_dir/newer-slurm package
  [[ ! -e $folder/complete ]] && command -v apt-get >/dev/null || return 0
  install_packages debian-archive-keyring patchelf
  mkdir -p "$folder"/{lists,archives}/partial
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
    "$debian_mirror trixie main" >"$folder/sources.list"
  local apt=(apt-get -qq -o Dir::Etc::SourceList="$folder/sources.list" -o Dir::Etc::SourceParts=-
    -o Dir::State::Lists="$folder/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$folder"
    -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends slurm-client slurmctld slurmd
  for package in "$folder"/archives/*.deb; do dpkg -x "$package" "$folder"; done
  rm -r "$folder"/{lists,archives}
  local libraries=("$folder"/usr/lib/*-linux-gnu) file
  # The daemons go by their own names.
  for file in "$folder"/usr/sbin/slurm*-wlm; do mv "$file" "${file%-wlm}"; done
  for file in "$folder"/usr/sbin/{slurmctld,slurmd,slurmstepd,munged,mungekey} \
    "$folder"/usr/bin/{sbatch,scancel,scontrol,sinfo,squeue,srun}; do
    patchelf --set-interpreter "${libraries[0]}"/ld-linux-*.so.* "$file"
    patchelf --force-rpath --set-rpath "${libraries[0]}:${libraries[0]}/slurm-wlm" "$file"
    ln -sf "$file" "$folder/"
  done
  for file in "${libraries[0]}"/slurm-wlm/*.so; do patchelf --remove-rpath "$file"; done
  touch "$folder/complete"
}

# Keeps Debian's kernel, BusyBox and the modules for Soft-RoCE outside the tree, for a QEMU guest.
unpack_guest() {
  local folder=$cache_dir/guest version
  [[ $(uname -m) == x86_64 ]] && command -v apt-get >/dev/null || return 0
  install_packages qemu-system-x86 cpio kmod ibverbs-providers
  [[ ! -e $folder/vmlinuz ]] || return 0
  rm -rf "$folder"
  unpack_packages "$folder/all" linux-image-amd64^ busybox-static
  version=$(basename "$folder"/all/lib/modules/*)
  /sbin/depmod -b "$folder/all" "$version"
  mkdir -p "$folder"/initrd/{bin,host}
  cp "$folder/all/bin/busybox" "$folder/initrd/bin"
  # The modules are numbered in the order in which they load.
  /sbin/modprobe -C /dev/null -d "$folder/all" -S "$version" --show-depends --all \
    virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe |
    awk -v to="$folder/initrd" '$1 == "insmod" && !seen[$2]++ { print $2; print to "/" 100 + NR ".ko" }' |
    xargs -d '\n' -n 2 cp
  mv "$folder/all/boot/vmlinuz-$version" "$folder/vmlinuz"
  rm -r "$folder/all"
}

# Debian has no kube-apiserver, so it comes from conda-forge. Without it, its tests are skipped.
unpack_kube_apiserver() {
  local folder=$cache_dir/kubernetes
  ! command -v kube-apiserver >/dev/null && [[ ! -x $folder/bin/kube-apiserver ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "The tests of stint::kubernetes need kube-apiserver or micromamba on the PATH." >&2
    return
  fi
  micromamba create -y -q -p "$folder" -c conda-forge --override-channels --no-deps \
    kubernetes-server=1.34
}

# Installs MinIO and SeaweedFS outside the tree, for the tests and benchmarks of the S3 store.
install_s3_servers() {
  local folder=$cache_dir/s3-servers
  ! (PATH=$PATH:$folder/bin && command -v minio && command -v weed) >/dev/null || return 0
  if ! command -v micromamba >/dev/null; then
    echo "The tests of stint::s3 need minio and weed, or micromamba, on the PATH." >&2
    return
  fi
  micromamba create -y -q -p "$folder" -c conda-forge --override-channels \
    minio-server=2025.01.20 seaweedfs=4.18
}

install_services() {
  install_packages ibsim-utils libumad2sim0 infiniband-diags patchelf xz-utils
  unpack_etcd
  unpack_daemons
  unpack_newer_slurm
  unpack_guest
  unpack_kube_apiserver
  install_s3_servers
}
