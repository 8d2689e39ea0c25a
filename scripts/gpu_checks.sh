#!/usr/bin/env bash
# Every GPU check, then every benchmark in docs/performance.md. Needs a Hopper card of 80 GB.
#   scripts/gpu_checks.sh [checks] [groups] [faults] [shapes] [benchmarks]
# `groups` and `faults` give each of up to four ranks a card if there are enough, or share the first.
# MODEL_CONFIGS is a folder with the config.json of each model named below, in a folder of that name.
set -euo pipefail
cd "$(dirname "$0")/.."
export MODEL_CONFIGS=${MODEL_CONFIGS:-../shared/model-configs}
python=${PYTHON:-python3}

check() {
  "$python" -m pytest -q -s -m gpu --timeout 1800 "$@"
}

# Runs each argument's tests at once. They are small and mostly wait, so they can share a card.
together() {
  local jobs=() failed=0 words
  for tests in "$@"; do
    read -ra words <<<"$tests"
    # Each would start a thread for every core, and together they would crawl.
    (output=$(OMP_NUM_THREADS=2 check "${words[@]}" 2>&1) && echo "$output" || { echo "$output" && false; }) &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || failed=1; done
  return $failed
}

checks() {
  together tests/kernels tests/engine/test_{design_rules,generation,speculation,images,grammars,fp8}.py \
    "tests/gpu/test_whole_path.py -k alone" tests/machine
}

groups() {
  together tests/parallel/test_{layouts,speculation,masks}.py "tests/gpu/test_whole_path.py -k group-" \
    tests/parallel/test_deepseek_and_fp8.py "tests/parallel/test_engines.py tests/parallel/test_images.py tests/e2e/test_images.py"
}

faults() {
  check tests/gpu/test_faults.py
}

shapes() {
  check tests/gpu/test_{hybrid,vision,real}_shapes.py tests/e2e/test_flagship.py
}

bench() {
  "$python" -m moesaic bench "$MODEL_CONFIGS/$1" --load-format dummy --language-model-only "${@:2}"
}

benchmarks() {
  bench llama-3.1-8b --work 1:1024:128 --work 64:1024:128 --work 1:8192:1
  bench qwen3-30b-a3b --work 1:1024:128 --work 64:1024:128 --work 1:8192:1 --work 1:128:1
  bench qwen3-30b-a3b --work 1:128:1 --enforce-eager
  bench qwen3-30b-a3b-fp8 --work 1:1024:128 --work 64:1024:128 --work 1:8192:1
  bench deepseek-v2-lite --work 1:1024:128 --work 64:1024:128 --work 1:8192:1
  bench qwen3.5-0.8b --work 1:1024:128 --work 64:1024:128 --work 1:8192:1
  local large=(qwen3.5-35b-a3b --gpu-memory-utilization 0.96 --work 1:1024:128 --work 32:1024:128)
  bench "${large[@]}"
  bench "${large[@]}" --speculative-tokens 3 --no-adaptive-speculation
  bench "${large[@]}" --speculative-tokens 3 # random weights accept nothing, so it should stop
  "$python" scripts/bench_agree.py
  "$python" scripts/bench_delta_prefill.py
  "$python" scripts/bench_latent_attention.py
  "$python" -m scripts.bench_images
  "$python" -m scripts.bench_grammars "$MODEL_CONFIGS/llama-3.1-8b"
}

for part in ${*:-checks groups faults shapes benchmarks}; do
  case $part in
  checks | groups | faults | shapes | benchmarks) "$part" ;;
  *) echo "usage: $0 [checks] [groups] [faults] [shapes] [benchmarks]" >&2 && exit 2 ;;
  esac
done
