#!/usr/bin/env bash
# Every GPU check, then every benchmark in docs/performance.md. Needs a Hopper card of 80 GB.
#   scripts/gpu_checks.sh [checks] [groups] [benchmarks]
# `groups` gives each of up to four ranks a card if there are enough, and else shares the first.
# MODEL_CONFIGS is a folder with the config.json of each model named below, in a folder of that name.
set -euo pipefail
cd "$(dirname "$0")/.."
export MODEL_CONFIGS=${MODEL_CONFIGS:-../shared/model-configs}
python=${PYTHON:-python3}

check() {
  "$python" -m pytest -q -s -m gpu --timeout 1800 "$@"
}

checks() {
  # These are small and mostly wait for compilers, so they share the card.
  local jobs=() failed=0
  for tests in tests/kernels tests/engine/test_{design_rules,generation,speculation,images}.py tests/gpu/test_whole_path.py; do
    (output=$(check "$tests" -k "not group-" 2>&1) && echo "$output" || { echo "$output" && false; }) &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || failed=1; done
  check tests/gpu/test_{hybrid,vision}_shapes.py || failed=1
  check tests/gpu/test_real_shapes.py && return $failed
}

groups() {
  local failed=0
  check tests/parallel tests/e2e/test_images.py || failed=1
  check tests/gpu/test_whole_path.py -k group- && return $failed
}

bench() {
  "$python" -m moesaic bench "$MODEL_CONFIGS/$1" --load-format dummy --language-model-only "${@:2}"
}

benchmarks() {
  bench llama-3.1-8b --work 1:1024:128 --work 64:1024:128 --work 1:8192:1
  bench qwen3-30b-a3b --work 1:1024:128 --work 64:1024:128 --work 1:8192:1 --work 1:128:1
  bench qwen3-30b-a3b --work 1:128:1 --enforce-eager
  bench qwen3.5-0.8b --work 1:1024:128 --work 64:1024:128 --work 1:8192:1
  local large=(qwen3.5-35b-a3b --gpu-memory-utilization 0.96 --work 1:1024:128 --work 32:1024:128)
  bench "${large[@]}"
  bench "${large[@]}" --speculative-tokens 3 --no-adaptive-speculation
  bench "${large[@]}" --speculative-tokens 3 # random weights accept nothing, so it should stop
  "$python" scripts/bench_agree.py
  "$python" scripts/bench_delta_prefill.py
  "$python" -m scripts.bench_images
}

for part in ${*:-checks groups benchmarks}; do
  case $part in
  checks | groups | benchmarks) "$part" ;;
  *) echo "usage: $0 [checks] [groups] [benchmarks]" >&2 && exit 2 ;;
  esac
done
