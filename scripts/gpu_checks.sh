#!/usr/bin/env bash
# The GPU checks and benchmarks, in the parts that docs/performance.md lists: gpu_checks.sh [PART ...]
# They need a Hopper card of 80 GB, and assume that `kernels` has run once on the machine.
# Groups give each of up to four ranks a card if there are enough, or share the first.
# MODEL_CONFIGS is a folder with the config.json of each model named below, in a folder of that name.
# Without a network, GRANITE_FILES is a folder with the JSON files of Granite 3.1 1B-A400M.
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

# As on a machine where `moesaic precompile` has never run.
unbuilt() {
  MOESAIC_KERNEL_DIR=$(mktemp -d) "$@"
}

# Random weights repeat themselves, so drafts from text would flatter them.
# Only chats need the host tier, whose pinning would add half a minute to each run.
bench() {
  local plain=()
  [[ $* == *--speculative-* ]] || plain+=(--speculative-tokens=0)
  [[ $* == *agents:* ]] || plain+=(--kv-offloading-size=0)
  "$python" -m moesaic bench "$MODEL_CONFIGS/$1" --load-format dummy --language-model-only \
    "${plain[@]}" "${@:2}"
}

script() {
  "$python" -m "benchmarks.$1" "${@:2}"
}

is_h200() {
  (($(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits) >= 140000)) && return
  echo "Left out: this part needs a card of 141 GB." && false
}

kernels() {
  "$python" -m moesaic precompile
}

steps() {
  for model in llama-3.1-8b qwen3-30b-a3b-fp8 qwen3.5-0.8b; do
    bench $model --kv-cache-tokens 65536 --work 1:1024:128 --work 64:512:64 --work 1:8192:1
  done
}

# The times come first, while nothing else uses the card.
quick() {
  steps
  local cores
  cores=$(OMP_NUM_THREADS='' nproc)
  OMP_NUM_THREADS=1 "$python" -m pytest -m gpu -p tests.gpu.quick --dist loadgroup \
    -n $((cores < 16 ? cores : 16))
}

checks() {
  local engines
  mapfile -t engines < <(grep -lE 'device_type|mark.gpu' tests/{engine,models}/test_*.py)
  together "tests/kernels -n 4" "${engines[@]}" "tests/gpu/test_whole_path.py -k alone" \
    "tests/machine tests/cli/test_make_install.py"
}

# Ranks that share a card spin while they wait for each other, so few groups run at once.
layouts() {
  together "tests/parallel/test_layouts.py -k "{flashinfer,collective}
}

groups() {
  together "tests/parallel/test_speculation.py tests/parallel/test_large_steps.py" \
    "$(echo tests/parallel/test_{deepseek_and_fp8,engines,images,masks}.py)"
}

servers() {
  together "tests/gpu/test_whole_path.py -k group-" tests/e2e/test_images.py
}

faults() {
  check tests/gpu/test_faults.py
}

accuracy() {
  check tests/gpu/test_real_shapes.py -k BesideTransformers
  unbuilt check tests/gpu/test_real_shapes.py -k "BesideTransformers and llama"
}

families() {
  check tests/gpu/test_family_shapes.py -n 3
}

formats() {
  check tests/quant -n 8
  script bench_loading bf16 fp8 nvfp4 awq
}

memory() {
  check tests/gpu/test_real_shapes.py -k "not BesideTransformers"
}

hybrids() {
  check tests/gpu/test_{hybrid,vision}_shapes.py tests/e2e/test_flagship.py
}

usual=(--work 1:1024:128 --work 64:1024:128 --work 1:8192:1)

bench-dense() {
  bench llama-3.1-8b "${usual[@]}"
  unbuilt bench llama-3.1-8b --work 1:8192:1
  bench qwen3.5-0.8b "${usual[@]}"
}

bench-moe() {
  bench qwen3-30b-a3b "${usual[@]}" --work 1:32640:128
  bench qwen3-30b-a3b-fp8 "${usual[@]}"
  bench deepseek-v2-lite "${usual[@]}"
}

bench-hybrid() {
  local large=(qwen3.5-35b-a3b --gpu-memory-utilization 0.975 --work 32:1024:128)
  bench "${large[@]}" "${usual[@]}"
  large+=(--work 1:1024:128 --speculative-tokens 3)
  bench "${large[@]}" --no-adaptive-speculation
  bench "${large[@]}" # random weights accept nothing, so it should stop
}

# A step's time is inter_token_ms_p50. Steps with drafts yield a forced 3.0 tokens.
speculation() {
  check tests/engine/test_narrow_head.py tests/bench/test_bench.py
  is_h200 || return 0
  local model=(qwen3.5-35b-a3b --max-num-seqs 64 --max-model-len 32768 --rounds 2)
  local work=(--work={1,8,64}:1024:384:chat --work={1:1024,8:1024,1:30000}:384)
  bench "${model[@]}" "${work[@]}"
  bench "${model[@]}" "${work[@]}" --speculative-tokens 3 --no-adaptive-speculation --force-tokens 3.0
  # Nothing is accepted. Compare decode_step_ms with the first run's.
  bench "${model[@]}" --work={1,8,64}:1024:384:chat --speculative-tokens 3 --force-tokens 1
}

drafters() {
  together "tests/engine/test_drafters.py tests/kernels/test_block_attention.py" tests/parallel/test_drafters.py
  local forced=(--max-num-seqs 64 --max-model-len 32768 --rounds 2 --no-adaptive-speculation)
  forced+=(--work={1,8,64}:1024:256 --work=1:30000:256)
  bench qwen3-30b-a3b "${forced[@]}" --kv-cache-tokens 98304 --force-tokens 3 \
    --speculative-model "$MODEL_CONFIGS/eagle3-qwen3-30b-a3b"
  is_h200 || return 0
  bench qwen3.5-35b-a3b "${forced[@]}" --force-tokens 5 --speculative-tokens 7 \
    --speculative-model "$MODEL_CONFIGS/dflash-qwen3.5-35b-a3b"
}

products() {
  script bench_products 4B 32B 128x8x2048x768 --tp 1 8 --formats bf16 fp8 fp8-row int4 nvfp4 \
    --tokens 1 16 64 256 8192 --jobs 14
}

picking() {
  script bench_picking
  local small=(qwen3-30b-a3b --kv-cache-tokens 16384 --max-num-seqs 8)
  bench "${small[@]}" --work=1:1024:256{,:chat}
  # Text drafts that all fail. Compare decode_step_ms with the last row's.
  bench "${small[@]}" --work=1:1024:256:chat --speculative-method ngram --force-tokens 1
  for rule in shipped apart grouped; do
    echo "Experts that rows share, $rule:"
    script bench_products 256x8x2048x512 --formats bf16 fp8 nvfp4 --tokens 2 4 8 16 \
      --shared 0.4 --experts $rule --jobs 3
  done
}

# Two layers of each ratio. So small a vocabulary leaves the output head out of the times.
deepseek-v4() {
  together "tests/kernels/test_compressed.py tests/kernels/test_streams.py -n 4" \
    tests/models/test_deepseek_v4.py "tests/models/test_families.py -k deepseek_v4" \
    tests/e2e/test_deepseek_v4.py
  check tests/gpu/test_family_shapes.py -k deepseek-v4
  local cut='{"num_hidden_layers": 4, "compress_ratios": [4, 128, 4, 128, 0], "num_hash_layers": 1, "vocab_size": 1024}'
  bench deepseek-v4-flash --hf-overrides "$cut" --max-num-seqs 64 \
    --max-model-len 131072 --kv-cache-tokens 262144 "${usual[@]}" --work=1:{4000,128000}:128
}

# Three layers of KDA and one of sparse attention, all with experts, and almost no output head.
glm-flash() {
  local kernels="tests/kernels/test_pools.py tests/kernels/test_delta_net.py -k"
  together "$kernels pools" "$kernels kda" "$kernels steepest" tests/models/test_glm_flash.py \
    "tests/models/test_families.py -k glm5_next" "tests/gpu/test_family_shapes.py -k glm-5.3-flash"
  local cut='{"num_hidden_layers": 4, "first_k_dense_replace": 0, "vocab_size": 1024,'
  cut+=' "layer_types": [], "indexer_types": [], "mlp_layer_types": []}'
  bench glm-5.3-flash --hf-overrides "$cut" --max-num-seqs 64 \
    --max-model-len 131072 --kv-cache-tokens 262144 "${usual[@]}" --work=1:{4000,128000}:128
}

sparse() {
  deepseek-v4
  glm-flash
}

sweep() {
  script bench_sweep "$MODEL_CONFIGS"/{llama-3.1-8b,qwen3-30b-a3b-fp8,gpt-oss-20b,qwen3.5-0.8b} \
    --seed "${SEED:-0}" --cells 8
  bench qwen3-30b-a3b-fp8 --rounds 1 --work={24:1500:200:rate=4,96:1500:200:rate=16}
}

launch() {
  local launch=(script bench_router "$MODEL_CONFIGS/llama-3.1-8b")
  echo "Cold:" && TRITON_CACHE_DIR=$(mktemp -d) unbuilt "${launch[@]}"
  "${launch[@]}" >/dev/null # builds whatever Triton's own cache lacks
  echo "With kernels built:" && "${launch[@]}"
  script profile_steps "$MODEL_CONFIGS/qwen3.5-0.8b"
}

router() {
  is_h200 || return 0
  script profile_steps "$MODEL_CONFIGS/qwen3-30b-a3b"
  script bench_router "$MODEL_CONFIGS/qwen3-30b-a3b" 256:1024:128
}

load() {
  is_h200 || return 0
  local crowd=(--max-num-seqs 512 --no-enable-prefix-caching --work 512:1024:128 --rounds 1)
  bench qwen3.5-35b-a3b "${crowd[@]}" --gpu-memory-utilization 0.985
  bench qwen3.5-35b-a3b "${crowd[@]}" --quantization fp8
  bench qwen3.5-35b-a3b --engine --quantization fp8 --max-model-len 32768 \
    --work agents:32:2048:32768
}

attention() {
  together tests/kernels/test_{tiled,prompt_routes}.py tests/engine/test_shared_prefixes.py
  script bench_attention
}

long-contexts() {
  local shared=(--max-model-len 32768 --work 64:16640:128:shared=16384)
  local prefills=(--work 1:30000:1 --work 8:8192:1)
  bench llama-3.1-8b "${shared[@]}"
  is_h200 || return 0
  bench qwen3-30b-a3b "${shared[@]}" "${prefills[@]}"
  bench qwen3-30b-a3b "${prefills[@]}" --max-model-len 32768 --max-num-batched-tokens 16384
  bench qwen3-30b-a3b "${prefills[@]}" --max-model-len 32768 --kv-cache-dtype fp8
}

tier() {
  together tests/kernels/test_moves.py tests/{engine,parallel}/test_host_tier.py
  script bench_host_tier
  for gib in 0 16; do # what it costs streams that keep evicting, and never hit
    bench llama-3.1-8b --kv-cache-tokens 65536 --kv-offloading-size $gib --work={32:1024:128,8:4096:1}
  done
}

# An embedding's rate beside a prefill's, in the engine and through a server.
embeddings() {
  together tests/pooling/test_{models,trained}.py
  script bench_embeddings rates "$MODEL_CONFIGS/llama-3.1-8b" 256:1024 1024:128
}

adapters() {
  together "tests/kernels/test_adapters.py tests/adapters/test_slots.py" \
    "tests/adapters/test_models.py -n 10" tests/adapters/test_ranks.py
  script bench_adapters "$MODEL_CONFIGS/llama-3.1-8b" 64:1024:128:adapters=16 1:1024:128:adapters=1
}

roles() {
  check tests/parallel/test_roles.py -n 3
  script bench_transfers
}

# The times come first, and so does the test that watches the card's free memory.
rl() {
  script bench_updates
  check tests/rl/test_in_place.py
  together tests/rl/test_routed_experts.py "tests/rl/test_updates.py -k "{silent,moved}
}

agents() {
  script bench_long_chats "${GRANITE_FILES:-ibm-granite/granite-3.1-1b-a400m-instruct}" \
    "$MODEL_CONFIGS/chat-templates/qwen3.jinja"
  is_h200 || return 0
  local chats=(--kv-cache-tokens 262144 --max-model-len 81920)
  chats+=(--hf-overrides '{"max_position_embeddings": 81920}')
  "$python" -c "import ray.serve" 2>/dev/null || chats+=(--engine)
  bench qwen3-30b-a3b "${chats[@]}" --work agents:24:14000:19000 \
    --work agents:24:14000:19000:pause=2 --work evicted:80000:256
}

features() {
  script bench_agree
  script bench_delta_prefill # needs fla-core
  script bench_images
  script bench_grammars "$MODEL_CONFIGS/llama-3.1-8b"
}

offline() {
  check tests/offline
  script bench_offline time "$MODEL_CONFIGS/qwen3.5-0.8b"
}

# One rank of a layout, with its links modelled.
rehearse() {
  bench "$1" --rehearse --rounds 1 --max-model-len 4096 --ceilings 4.2 790 "${@:2}"
}

wide=(--data-parallel-size 32 --enable-expert-parallel --max-num-batched-tokens 2048)
narrow=(--tensor-parallel-size 8 --max-num-batched-tokens 512 --max-num-seqs 32 --work={1,32}:1968:64)

# DeepSeek-V3 against the targets in docs/parallelism.md.
ranks() {
  is_h200 || return 0
  rehearse deepseek-v3 "${wide[@]}" --work={128,256}:1968:64
  rehearse deepseek-v3 "${wide[@]}" --work=256:1968:64 --enable-dbo
  rehearse deepseek-v3 "${narrow[@]}"
  script bench_latent_attention
}

exchanges() {
  together tests/parallel/test_{sums,across_nodes}.py "tests/parallel/test_halves.py -n 4" \
    "tests/bench/test_rehearsal.py tests/kernels/test_wide_latents.py" \
    "$(echo tests/kernels/test_{experts,four_bit}.py) -k no_peer"
}

ranks-wide() {
  is_h200 || return 0
  local wide=("${wide[@]}" --max-num-seqs 128 --work 128:1968:160)
  rehearse deepseek-v4-flash "${wide[@]}"
  rehearse glm-5.3-fp8 "${wide[@]}"
  rehearse qwen3.5-397b-a17b --quantization fp8 "${wide[@]}"
}

ranks-tp8() {
  is_h200 || return 0
  rehearse deepseek-v4-flash "${narrow[@]}"
  rehearse glm-5.3-fp8 "${narrow[@]}"
  rehearse qwen3.5-397b-a17b --quantization fp8 "${narrow[@]}"
}

whole="kernels checks layouts groups servers faults accuracy families formats memory hybrids"
whole+=" bench-dense bench-moe bench-hybrid products speculation drafters picking sparse sweep launch router load attention long-contexts tier roles rl embeddings adapters agents features"
whole+=" exchanges ranks ranks-wide ranks-tp8 offline"
parts="quick steps deepseek-v4 glm-flash $whole"
for part in "$@"; do
  [[ " $parts " == *" $part "* ]] || { echo "usage: $0 [PART ...], of: $parts" >&2 && exit 2; }
done
for part in ${*:-$whole}; do
  SECONDS=0
  "$part"
  echo "$part took $SECONDS s."
done
