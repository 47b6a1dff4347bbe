#!/usr/bin/env bash
# Builds scrimp, then tests, sanitizes and benchmarks it on a real GPU, with no network.
# usage: gpu_check.sh FOLDER_FOR_RESULTS
set -euo pipefail
results=$1
python=${PYTHON:-python3}

"$python" - <<'PYTHON'
import importlib.util, shutil, sys

modules = ["torch", "pyproject_hooks", "scikit_build_core", "pybind11", "pytest", "hypothesis"]
missing = [name for name in modules if not importlib.util.find_spec(name)]
missing += [name for name in ("nvcc", "compute-sanitizer") if not shutil.which(name)]
if "torch" not in missing and not __import__("torch").cuda.is_available():
    missing.append("a GPU that torch can see")
if missing:
    sys.exit(f"gpu-check needs, with {sys.executable}: {', '.join(missing)}")
PYTHON

mkdir -p "$results"
rm -rf build/gpu/dist build/gpu/site
architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())')
"$python" -m build --wheel --no-isolation --skip-dependency-check --outdir build/gpu/dist \
  -Cbuild-dir=build/gpu/cmake -Ccmake.define.SCRIMP_CUDA=ON \
  -Ccmake.define.SCRIMP_CUDA_ARCHITECTURES="$architecture"
"$python" -m zipfile --extract build/gpu/dist/*.whl build/gpu/site
export PYTHONPATH=$PWD/build/gpu/site

# A stage that fails does not stop the others: time on a card is scarce.
stage() {
  local name=$1 start=$SECONDS status=passed
  shift
  "$@" >"$results/$name.log" 2>&1 || status=FAILED
  echo "$name: $status in $((SECONDS - start)) s" | tee -a "$results/summary.txt"
}
sanitize() {
  # With torch's caching allocator an overrun would land in memory that the process owns.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --kernel-name kns=scrimp "$python" -m pytest -q -p no:cacheprovider -m "cuda and kernels" "${@:2}"
}

: >"$results/summary.txt"
stage selfcheck "$python" -m scrimp
stage tests "$python" -m pytest -q -m cuda --ignore tests/distributed &
stage distributed "$python" -m pytest -q -m cuda tests/distributed &
stage memcheck sanitize memcheck &
# Only the norm uses shared memory and block barriers.
stage racecheck sanitize racecheck -k sum_squares &
stage synccheck sanitize synccheck -k "sum_squares or any_lengths or same_bits" &
wait
stage bench "$python" -m scrimp.bench --device cuda --rounds 7 --json "$results/kernels.json"
stage swap "$python" -m scrimp.bench --device cuda --ops swap --sizes 2.5e8 --rounds 3 \
  --json "$results/swap.json"
cat "$results/bench.log" "$results/swap.log" "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
