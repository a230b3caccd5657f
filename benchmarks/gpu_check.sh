#!/usr/bin/env bash
# Runs every check that needs a GPU, with no network: builds the kernels in place, tests them, runs
# compute-sanitizer, benchmarks the ops and training steps, and trains the demo and the default
# method. It continues after a failed stage, and writes benchmarks/results/gpu-<GPU name>.json.
#
#   benchmarks/gpu_check.sh       on the first GPU
#   benchmarks/gpu_check.sh cpu   a short version without a GPU
#
# Install these beforehand. daod itself need not be installed.
#   - nvcc, a C++ compiler and, optionally, compute-sanitizer
#   - Python 3.12 or newer, as `python` on PATH, with torch 2.11 or newer and torchvision
#   - to build: setuptools, pybind11, cmake, ninja
#   - to test: pytest, pytest-benchmark
#   - to run: click, defusedxml, filelock, fonttools, jinja2, matplotlib, msgspec, numpy, pillow,
#     platformdirs, pycocotools, pyyaml, rich, safetensors, tensorboard, timm, tomli-w
set -uo pipefail
cd "$(dirname "$0")/.."
device=${1:-cuda}
out_dir=$PWD/build/gpu_check
rm -rf "$out_dir/logs" "$out_dir/demo" "$out_dir/train" "$out_dir"/*.json
mkdir -p "$out_dir/logs" "$out_dir/path"
ln -sfn "$PWD/cli" "$out_dir/path/daod_cli"
export PYTHONPATH=$PWD:$out_dir/path${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
ops_filter="" step_filter="" compiled_filter=r50 step_options=()
if [ "$device" = cpu ]; then
    export CUDA_VISIBLE_DEVICES=
    ops_filter="r18fpn or match or 2000" step_filter=r18 compiled_filter=r18
    step_options=(--steps 5)
elif ! python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    echo "torch sees no GPU. For a short version without one, run: $0 cpu" >&2
    exit 2
fi

# run_stage NAME SECONDS COMMAND...: times out after SECONDS, or 580 s into the script.
run_stage() {
    local name=$1 limit=$2 start=$SECONDS outcome=passed
    shift 2
    limit=$((limit < 580 - start ? limit : 580 - start))
    limit=$((limit > 1 ? limit : 1))
    [ "$device" = cpu ] && limit=0  # no timeout
    echo "== $name"
    timeout "$limit" "$@" 2>&1 | tee "$out_dir/logs/$name.log" || outcome="failed ($?)"
    record_outcome "$name" "$outcome" $((SECONDS - start))
    [ "$outcome" = passed ]
}

record_outcome() {
    printf '%s\t%s\t%s\n' "$1" "$2" "$3" >>"$out_dir/logs/stages.tsv"
}

run_sanitizer() {
    local sanitizer=(compute-sanitizer --error-exitcode 1)
    if ! timeout 15 "${sanitizer[@]}" python -c "import torch; torch.ones(1).cuda().sum().item()" \
        >"$out_dir/logs/sanitizer.log" 2>&1; then
        record_outcome sanitizer \
            "skipped: $(head -c 300 "$out_dir/logs/sanitizer.log" | tr '\t\n' '  ')" 0
        return
    fi
    # Without torch's cache, each tensor is an allocation whose bounds the sanitizer knows.
    run_stage memcheck 70 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" \
        python -m pytest -q tests/ops -m kernels -k cuda
    run_stage racecheck 30 "${sanitizer[@]}" --tool racecheck --kernel-name kernel_substring=daod \
        python -m daod_cli doctor
}

# run_benchmark NAME SECONDS FILE FILTER
run_benchmark() {
    run_stage "$1" "$2" python -m pytest -q "benchmarks/$3" -k "$4" \
        --benchmark-quiet --benchmark-json "$out_dir/$1.benchmark.json"
}

if run_stage build 120 env DAOD_CUDA=1 python setup.py --quiet build_ext --inplace; then
    run_stage doctor 30 python -m daod_cli doctor
    run_stage tests 90 python -m pytest -q tests/ops tests/gpu
    run_benchmark ops 150 test_ops.py "$ops_filter"
    run_benchmark step 90 test_step.py "$step_filter"
    run_benchmark loading 30 test_loading.py loader_wait_time
    run_stage demo 120 python -m daod_cli demo --device "$device" --out "$out_dir/demo" \
        "${step_options[@]}"
    run_stage train 90 python -m daod_cli train --device "$device" --out "$out_dir/train" \
        --src cityscapes --tgt foggy,beta=0.01 --data-root "$out_dir/demo/data" \
        --preset fast --model tiny-fpn --size 128 "${step_options[@]}"
    run_sanitizer
    DAOD_BENCHMARK_BATCH=8 run_benchmark batch8 90 test_step.py "$compiled_filter"
    DAOD_BENCHMARK_COMPILE=1 run_benchmark compiled 300 test_step.py "$compiled_filter"
fi
python benchmarks/collect_results.py "$out_dir"
