# Shared by demo, test and .ci/run, which source it. It leaves the shell in the repository's root.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

build_dir=${MOEJIT_BUILD_DIR:-build}
build_packages=(g++ cmake ninja-build libfmt-dev nlohmann-json3-dev libcli11-dev libxxhash-dev libfccp-dev
  libarchive-dev zlib1g-dev)
test_packages=("${build_packages[@]}" libgtest-dev libgmock-dev libboost-context-dev binutils make pkg-config python3-venv)

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

install_missing() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu. Going on as if its equivalents of these were installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "There is no sudo. As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Makes a virtual environment for the Python tests in the given folder. A second caller waits for the first.
# With --uv after the folder, uv installs the packages: it takes half of pip's time, but ignores pip's settings.
install_python_packages() (
  mkdir -p "$1"
  exec 9>"$1/lock"
  flock 9
  [[ -x $1/bin/pip ]] || python3 -m venv "$1"
  local install=("$1/bin/pip" install --quiet --disable-pip-version-check --no-compile)
  if [[ ${2:-} == --uv ]]; then
    "${install[@]}" uv==0.14.1
    install=("$1/bin/uv" pip install --quiet --system-certs --python "$1" --cache-dir "$1/cache")
  fi
  "${install[@]}" -r tests/python/requirements.txt
)

# Sets CUDA_HOME to a toolkit that has the driver's header, NVRTC's header and NVRTC. nvcc is not needed.
find_cuda() {
  local root roots=("${CONDA_PREFIX:-}/targets/"*-linux /usr/local/cuda /usr/local/cuda-1[23]* /opt/cuda /usr)
  [[ -z ${CUDA_HOME:-} ]] || roots=("$CUDA_HOME" "$CUDA_HOME/targets/"*-linux)
  for root in "${roots[@]}"; do
    if [[ -f $root/include/cuda.h && -f $root/include/nvrtc.h ]] &&
      [[ -n $(compgen -G "$root/lib*/libnvrtc.so.1[23]"; compgen -G "$root/lib/*-linux-gnu/libnvrtc.so.1[23]") ]]; then
      export CUDA_HOME=$root
      return
    fi
  done
  fail "CUDA's headers (cuda.h, nvrtc.h) and NVRTC, version 12.4 or newer, were not found${CUDA_HOME:+ in $CUDA_HOME}." \
    "Either add NVIDIA's package repository (https://developer.nvidia.com/cuda-downloads) and run" \
    "    sudo apt-get install cuda-cudart-dev-13-0 cuda-nvrtc-dev-13-0" \
    "or, without root, run" \
    "    conda install -c conda-forge cuda-cudart-dev cuda-nvrtc-dev" \
    "or set CUDA_HOME to a toolkit that you have. For a driver older than 580, take version 12."
}
