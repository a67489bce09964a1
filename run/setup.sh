# shellcheck shell=bash
# Makes and activates a virtual environment with the pinned versions, in .venv or $VENV.
#   source run/setup.sh        what the trainers need
#   source run/setup.sh dev    and what the tests and benchmarks need

set_up() {
    local here venv wanted=(requirements.txt) name
    here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
    venv=${VENV:-$here/../.venv}
    [[ ${1:-} == dev ]] && wanted+=(requirements-dev.txt)
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv" || return
    # shellcheck source=/dev/null
    source "$venv/bin/activate"
    for name in "${wanted[@]}"; do
        cmp -s "$here/$name" "$venv/$name" && continue
        echo "installing run/$name"
        python -m pip install --quiet -r "$here/requirements.txt" -r "$here/$name" || return
        cp "$here/$name" "$venv/$name"
    done
}
set_up "$@"
