# Sourced by the other scripts, from the repository's root: makes .venv and installs into it.

VENV=${NKERN_VENV:-.venv}

find_python() {
    for python in python3 python3.13 python3.12 python3.11; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$python" && return
    done
    echo "nkern needs Python 3.11 or later" >&2
    return 1
}

# Installs nkern with the given extra, if any, unless that was done since pyproject.toml last changed.
install_nkern() {
    local extra=${1:-} python
    local stamp="$VENV/nkern-${extra:-base}.installed"
    cmp -s pyproject.toml "$stamp" && return
    if [ ! -x "$VENV/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$VENV"
    fi
    echo "Installing nkern${extra:+[$extra]} in $VENV" >&2
    "$VENV/bin/python" -m pip install --quiet --no-compile --editable ".${extra:+[$extra]}"
    cp pyproject.toml "$stamp"
}

# Prints the extra that suits the NVIDIA driver, or nothing if there is no driver.
cuda_extra() {
    local report
    report=$(nvidia-smi 2>/dev/null) || return 0
    if [[ $report =~ CUDA\ Version:\ 12 ]]; then echo cu12; else echo cu13; fi
}

# The tests compile CUDA kernels even where there is no driver.
install_for_tests() {
    local cuda
    cuda=$(cuda_extra)
    install_nkern "dev,${cuda:-cu13}"
}
