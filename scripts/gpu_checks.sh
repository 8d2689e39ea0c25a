#!/usr/bin/env bash
# Every GPU check, then our GPU figures for docs/performance.md. Needs a Hopper card of 80 GB.
#   scripts/gpu_checks.sh [kernels] [checks] [groups] [faults] [shapes] [benchmarks] [serving] [features]
# Most of `serving` needs an H200's memory, and is left out on a smaller card.
# `groups` and `faults` give each of up to four ranks a card if there are enough, or share the first.
# MODEL_CONFIGS is a folder with the config.json of each model named below, in a folder of that name.
# Without a network, GRANITE_FILES is a folder with the JSON files of Granite 3.1 1B-A400M.
# `benchmarks` needs matplotlib, and `features` needs fla-core.
# The figures assume that `kernels` has run once on the machine.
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

kernels() {
  "$python" -m moesaic precompile
}

# As on a machine where `moesaic precompile` has never run.
unbuilt() {
  MOESAIC_KERNEL_DIR=$(mktemp -d) "$@"
}

checks() {
  together tests/kernels tests/engine/test_{design_rules,generation,speculation,images,grammars,fp8,large_steps}.py \
    "tests/gpu/test_whole_path.py -k alone" tests/machine
}

groups() {
  together tests/parallel/test_{layouts,speculation,masks}.py "tests/gpu/test_whole_path.py -k group-" \
    "tests/parallel/test_deepseek_and_fp8.py tests/parallel/test_large_steps.py" \
    "tests/parallel/test_engines.py tests/parallel/test_images.py tests/e2e/test_images.py"
}

faults() {
  check tests/gpu/test_faults.py
}

shapes() {
  check tests/gpu/test_{hybrid,vision,real}_shapes.py tests/e2e/test_flagship.py
  unbuilt check tests/gpu/test_real_shapes.py -k "BesideTransformers and llama"
}

bench() {
  "$python" -m moesaic bench "$MODEL_CONFIGS/$1" --load-format dummy --language-model-only "${@:2}"
}

script() {
  "$python" -m "scripts.$1" "${@:2}"
}

reports() {
  local usual=(--json --work 1:1024:128 --work 16:1024:128 --work 64:1024:128 --work 1:8192:1)
  bench llama-3.1-8b "${usual[@]}"
  bench qwen3-30b-a3b "${usual[@]}" --work 1:128:1 --work 1:32640:128
  bench qwen3-30b-a3b-fp8 "${usual[@]}"
  bench deepseek-v2-lite "${usual[@]}"
  bench qwen3.5-0.8b "${usual[@]}"
  bench qwen3.5-35b-a3b "${usual[@]}" --work 32:1024:128 --gpu-memory-utilization 0.975
}

benchmarks() {
  mkdir -p build
  reports | script plot_throughput build/throughput.svg
  script bench_latent_attention
}

serving() {
  script profile_steps "$MODEL_CONFIGS/qwen3.5-0.8b"
  local launch=(script bench_router "$MODEL_CONFIGS/llama-3.1-8b")
  echo "Cold:" && TRITON_CACHE_DIR=$(mktemp -d) unbuilt "${launch[@]}"
  "${launch[@]}" >/dev/null # builds whatever Triton's own cache lacks
  echo "With kernels built:" && "${launch[@]}"

  if (($(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits) < 140000)); then
    echo "Left out: the runs under load, which need a card of 141 GB." && return
  fi
  script profile_steps "$MODEL_CONFIGS/qwen3-30b-a3b"
  script bench_router "$MODEL_CONFIGS/qwen3-30b-a3b" 256:1024:128
  local crowd=(--max-num-seqs 512 --no-enable-prefix-caching) round=(--work 512:1024:128 --rounds 1)
  local fp8=("$MODEL_CONFIGS/qwen3.5-35b-a3b" --language-model-only --quantization fp8)
  bench qwen3.5-35b-a3b "${crowd[@]}" "${round[@]}" --gpu-memory-utilization 0.985
  bench qwen3.5-35b-a3b "${crowd[@]}" "${round[@]}" --quantization fp8
  script profile_steps "${fp8[@]}" "${crowd[@]}" --streams 512
  script bench_agents "${fp8[@]}"
}

features() {
  bench llama-3.1-8b --work 1:8192:1
  unbuilt bench llama-3.1-8b --work 1:8192:1
  bench qwen3-30b-a3b --work 1:128:1 --enforce-eager
  local large=(qwen3.5-35b-a3b --gpu-memory-utilization 0.975 --work 1:1024:128 --work 32:1024:128)
  bench "${large[@]}" --speculative-tokens 3 --no-adaptive-speculation
  bench "${large[@]}" --speculative-tokens 3 # random weights accept nothing, so it should stop
  script bench_agree
  script bench_delta_prefill
  script bench_images
  script bench_grammars "$MODEL_CONFIGS/llama-3.1-8b"
}

parts="kernels checks groups faults shapes benchmarks serving features"
for part in ${*:-$parts}; do
  [[ " $parts " == *" $part "* ]] || { echo "usage: $0 [PART ...], of: $parts" >&2 && exit 2; }
  "$part"
done
