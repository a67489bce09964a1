#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source run/setup.sh dev
exec python -m pytest -q -n 2 --dist worksteal "$@"
