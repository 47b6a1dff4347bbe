#!/usr/bin/env bash
# Installs scrimp as a user would, in a new environment outside the checkout and with no nvcc on the
# path, and runs the README's first example. The wheel is the newest in dist/, and git is HEAD.
# usage: check_installs.sh TORCH_VERSION {wheel,sdist,git}...
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
source tests/packaging/without_nvcc.sh

awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' README.md >"$work/first.py"
"$root/.venv/bin/python" -m venv "$work/env"
in_env() { (cd "$work" && without_nvcc "$work/env/bin" "$@"); }
in_env pip install --quiet "torch==$1"

for source in "${@:2}"; do
  case $source in
    wheel) in_env pip install --quiet "$(ls -t "$root"/dist/*.whl | head -n 1)" ;;
    # This one builds against the environment's own torch, and git against the newest.
    sdist)
      "$root/.venv/bin/python" -m build --sdist --no-isolation --skip-dependency-check \
        --outdir "$work" >/dev/null
      in_env pip install --quiet scikit-build-core pybind11 cmake ninja
      in_env pip install --quiet --no-build-isolation "$work"/scrimp-*.tar.gz
      ;;
    git) in_env pip install --quiet "git+file://$root@$(git rev-parse HEAD)" ;;
    *) echo "'$source' is none of wheel, sdist and git" >&2 && exit 2 ;;
  esac
  in_env python first.py
  in_env python -m scrimp
  in_env python -m scrimp.bench --ops adamw swap --sizes 1e5 --rounds 1
  in_env pip uninstall --quiet --yes scrimp
  echo "$source installs and runs under torch $1"
done
