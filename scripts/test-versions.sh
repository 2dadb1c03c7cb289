#!/bin/sh
# Test a built wheel, outside the checkout, at both ends of the supported versions.
set -eu
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Build from a copy, so that no stale build folder can supply a file that the wheel would lack.
cd "$(dirname "$0")/.."
mkdir "$work/project"
git ls-files -z | tar --null --files-from - -cf - | tar -xf - -C "$work/project"
cd "$work/project"
"$python" -m venv "$work/venv"
"$work/venv/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$work/dist" .
rm -rf fxshard fxshard.egg-info build # the tests can now import only the wheel
wheel=$(echo "$work"/dist/fxshard-*.whl)

check() {
    "$python" -m venv --clear "$work/venv" &&
        "$work/venv/bin/python" -m pip install --quiet "${wheel}[dev]" "$@" &&
        "$work/venv/bin/python" -m pip freeze | grep -E '^(torch|transformers)==' &&
        OMP_NUM_THREADS=1 "$work/venv/bin/python" -m pytest -n 2
}

status=0
check 'torch==2.11.*' 'transformers==5.17.*' || status=1
check torch transformers || status=1
exit $status
