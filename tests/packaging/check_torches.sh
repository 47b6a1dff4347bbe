#!/usr/bin/env bash
# Runs pytest on the latest wheel in dist/ under each release of torch, such as "2.11 newest".
# usage: check_torches.sh RELEASES PYTEST_OPTION...
set -euo pipefail
wheel=$(ls -t dist/*.whl | head -n 1)
packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
# A CUDA build of torch takes 6 GB, so there is one environment at a time.
env=$(mktemp -d)
trap 'rm -rf "$env"' EXIT

failed=()
for release in $1; do
  torch=("torch==$release.*")
  [[ $release != newest ]] || torch=(--requirement requirements-newest.txt)
  .venv/bin/python -m venv --clear "$env"
  "$env/bin/pip" install --quiet "${torch[@]}" "$wheel"
  # All else comes from .venv, after this environment's own packages, so only torch differs.
  packages .venv >"$(packages "$env")/tools.pth"
  "$env/bin/python" - <<'PYTHON'
import sys, scrimp, torch
for module in (scrimp, scrimp._C, torch):
    assert module.__file__.startswith(sys.prefix), f"{module.__file__} is not the one under test"
print(f"Testing the wheel under torch {torch.__version__}.")
PYTHON
  PATH="$env/bin:$PATH" python -m pytest "${@:2}" || failed+=("$release")
done
if ((${#failed[@]})); then
  echo "tests failed under torch ${failed[*]}" >&2
  exit 1
fi
