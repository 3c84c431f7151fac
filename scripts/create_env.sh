#!/usr/bin/env bash
# Creates or completes an environment with MMDetection and this checkout.
# Usage: create_env.sh DIRECTORY [auto|conda|pip]
set -euo pipefail

env_directory=$1
stack=${2:-auto}
conda=$(command -v micromamba || command -v conda || true)
pip=("$env_directory/bin/python" -m pip --quiet)
version_constraints=(mmdet==3.3.0)

if [[ $stack == auto ]]; then
    if [[ -d $env_directory/conda-meta ]]; then stack=conda; else stack=pip; fi
fi

if [[ $stack == conda && -f $env_directory/pyvenv.cfg || $stack == pip && -d $env_directory/conda-meta ]]; then
    echo "$env_directory is not a $stack environment; choose another directory with VENV=." >&2
    exit 1
fi

# Python 3.10 and torch 2.1, for which mmcv comes prebuilt
create_conda_env() {
    [[ -n $conda || -x $env_directory/bin/python ]] || { echo 'The conda stack requires micromamba or conda on PATH.' >&2; exit 1; }
    echo "Creating $env_directory from conda-forge; this takes about a minute."
    [[ -x $env_directory/bin/python ]] || "$conda" create --yes --quiet --prefix "$(get_absolute_path "$env_directory")" \
        --override-channels --channel conda-forge \
        python=3.10 'mmcv=2.1.0=cpu*' 'pytorch=2.1.*=cpu*' torchvision pip 'setuptools<80'
    version_constraints+=('numpy<2' 'opencv-python-headless<4.11')
}

# A current Python and torch, for which mmcv has to be compiled
create_pip_env() {
    echo "Creating $env_directory with pip."
    [[ -x $env_directory/bin/python ]] || "${PYTHON:-python$(<.python-version)}" -m venv "$env_directory"
    "${pip[@]}" install 'torch~=2.16.0' torchvision
    "$env_directory/bin/python" scripts/install_mmdet.py
}

get_absolute_path() { [[ $1 == /* ]] && echo "$1" || echo "$PWD/$1"; }

case $stack in
    conda) create_conda_env ;;
    pip) create_pip_env ;;
    *) echo "The stack must be auto, conda or pip, not '$stack'." >&2; exit 1 ;;
esac

# openmim is installed without its dataset downloader, which would downgrade setuptools to 60.2.
"${pip[@]}" install "${version_constraints[@]}" --editable '.[benchmark,dev,onnx]' click colorama model-index pandas requests tabulate
"${pip[@]}" install --no-deps openmim
if [[ $stack == conda ]]; then
    # MMDeploy needs torch.jit.trace, which the pip stack lacks. Its own requirements would downgrade
    # protobuf below what onnx needs.
    "${pip[@]}" install aenum multiprocess prettytable
    "${pip[@]}" install --no-deps mmdeploy==1.3.1
fi
