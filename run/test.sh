#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source run/setup.sh dev
# Three workers keep two cores busy, since many tests wait for ranks to meet.
exec python -m pytest -q -n 3 --dist worksteal "$@"
