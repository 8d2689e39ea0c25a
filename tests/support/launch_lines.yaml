# Published launch lines. "recipes" is github.com/vllm-project/recipes, and "card" the model's own.
# Shell variables are filled in, and of a line's many variables for AMD's cards a few are kept.
# Each has the settings that it gives, besides its model, or the words with which it is refused.
# `tiny` is the family of the checkpoint that stands in, and `stored` its quantisation.
- source: recipes, Llama/Llama3.1_AMD.md
  line: vllm serve meta-llama/Llama-3.1-8B-Instruct --disable-log-requests -tp 1
  tiny: llama
  settings: {}
- source: recipes, Llama/Llama3.3-70B.md
  line: >-
    vllm serve nvidia/Llama-3.3-70B-Instruct-FP8 --config Llama3.3_Hopper.yaml
    --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240
  files:
    Llama3.3_Hopper.yaml: |
      kv-cache-dtype: fp8
      async-scheduling: true
      no-enable-prefix-caching: true
      max-num-batched-tokens: 8192
  tiny: llama
  stored: modelopt-fp8
  settings: {kv_cache_dtype: fp8, enable_prefix_caching: false, max_num_batched_tokens: 8192,
    max_num_seqs: 512, max_model_len: 10240}
- source: vLLM's docs, configuration/serve_args.md
  line: vllm serve --config config.yaml
  files:
    config.yaml: |
      model: meta-llama/Llama-3.1-8B-Instruct
      host: "127.0.0.1"
      port: 6379
      uvicorn-log-level: "info"
  tiny: llama
  settings: {model: meta-llama/Llama-3.1-8B-Instruct, port: 6379}
- source: mintlify.com/vllm-project/vllm/serving/cli-usage
  line: vllm serve meta-llama/Llama-3.2-1B-Instruct --dtype auto --max-model-len 4096 --trust-remote-code
  tiny: llama
  settings: {max_model_len: 4096}
- source: a user's guide to tool calls on GitHub
  line: >-
    vllm serve meta-llama/Llama-3.1-8B-Instruct --host 0.0.0.0 --port 8000 --enable-auto-tool-choice
    --tool-call-parser llama3_json --max-model-len 128000
  tiny: llama
  settings: {host: 0.0.0.0, tool_call_parser: llama3_json, max_model_len: 128000}
- source: DeepSeek-R1's README
  line: >-
    vllm serve deepseek-ai/DeepSeek-R1-Distill-Qwen-32B --tensor-parallel-size 2
    --max-model-len 32768 --enforce-eager
  tiny: qwen2
  settings: {tensor_parallel_size: 2, max_model_len: 32768, enforce_eager: true}
- source: card
  line: vllm serve Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1
  tiny: qwen3
  settings: {}
- source: Qwen3's guide to vLLM
  line: vllm serve Qwen/Qwen3-8B --enable-auto-tool-choice --tool-call-parser hermes
  tiny: qwen3
  settings: {tool_call_parser: hermes}
- source: Qwen3's guide to vLLM
  line: vllm serve Qwen/Qwen3-8B --chat-template ./qwen3_nonthinking.jinja
  files: {qwen3_nonthinking.jinja: "{{ messages[-1].content }}<think></think>"}  # a stand-in
  tiny: qwen3
  settings: {chat_template: ./qwen3_nonthinking.jinja}
- source: Qwen3's guide to vLLM
  line: >-
    vllm serve Qwen/Qwen3-8B
    --rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
    --max-model-len 131072
  tiny: qwen3
  settings:
    max_model_len: 131072
    hf_overrides:
      rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
- source: Qwen3's guide to vLLM
  line: vllm serve Qwen/Qwen3-8B-FP8
  tiny: qwen3
  stored: fp8
  settings: {}
- source: Qwen3's guide to vLLM
  line: vllm serve Qwen/Qwen3-8B-AWQ
  tiny: qwen3
  stored: awq
  settings: {}
- source: recipes, Qwen/Qwen3.md
  line: >-
    VLLM_USE_V1=1 VLLM_ROCM_USE_AITER=1 vllm serve Qwen/Qwen3-235B-A22B --trust-remote-code -tp 4
    --disable-log-requests --swap-space 32 --distributed-executor-backend mp
    --max-num-batched-tokens 32768 --max-model-len 32768 --no-enable-prefix-caching
    --gpu-memory-utilization 0.8
  tiny: qwen3_moe
  settings: {tensor_parallel_size: 4, max_num_batched_tokens: 32768, max_model_len: 32768,
    enable_prefix_caching: false, gpu_memory_utilization: 0.8}
- source: recipes, Qwen/Qwen3-Coder-480B-A35B.md
  line: >-
    vllm serve Qwen/Qwen3-Coder-480B-A35B-Instruct --tensor-parallel-size 8 --max-model-len 32000
    --enable-auto-tool-choice --tool-call-parser qwen3_coder
  tiny: qwen3_moe
  settings: {tensor_parallel_size: 8, max_model_len: 32000, tool_call_parser: qwen3_coder}
- source: recipes, Qwen/Qwen3-Coder-480B-A35B.md
  line: >-
    VLLM_USE_DEEP_GEMM=1 vllm serve Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8 --enable-expert-parallel
    --data-parallel-size 8 --enable-auto-tool-choice --tool-call-parser qwen3_coder
  tiny: qwen3_moe
  stored: fp8
  settings: {enable_expert_parallel: true, data_parallel_size: 8, tool_call_parser: qwen3_coder}
- source: card
  line: >-
    vllm serve Qwen/Qwen3.5-35B-A3B --port 8000 --tensor-parallel-size 8 --max-model-len 262144
    --reasoning-parser qwen3
    --speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'
  tiny: qwen3_5_moe
  settings: {tensor_parallel_size: 8, max_model_len: 262144, speculative_tokens: 2,
    speculative_method: mtp}
- source: recipes, Qwen/Qwen3.5.md
  line: >-
    vllm serve Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel --mm-encoder-tp-mode data
    --mm-processor-cache-type shm --reasoning-parser qwen3 --enable-prefix-caching
  tiny: qwen3_5_moe
  stored: fp8
  settings: {data_parallel_size: 8, enable_expert_parallel: true}
- source: recipes, Qwen/Qwen3.5.md
  line: >-
    vllm serve Qwen/Qwen3.5-397B-A17B-FP8 -tp 2 --enable-expert-parallel --language-model-only
    --reasoning-parser qwen3 --enable-prefix-caching
  tiny: qwen3_5_moe
  stored: fp8
  settings: {tensor_parallel_size: 2, enable_expert_parallel: true, language_model_only: true}
- source: recipes, Qwen/Qwen3.5.md, as a container's arguments
  line: vllm serve --model Qwen/Qwen3.5-35B-A3B --host 0.0.0.0 --port 8000
  tiny: qwen3_5_moe
  settings: {model: Qwen/Qwen3.5-35B-A3B, host: 0.0.0.0}
- source: card, with the model's name for its dots
  line: >-
    VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve Qwen/Qwen3.5-35B-A3B --hf-overrides '{"text_config":
    {"rope_parameters": {"mrope_interleaved": true, "mrope_section": [11, 11, 10], "rope_type":
    "yarn", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "factor": 4.0,
    "original_max_position_embeddings": 262144}}}' --max-model-len 1010000
  tiny: qwen3_5_moe
  settings:
    max_model_len: 1010000
    hf_overrides:
      text_config:
        rope_parameters: {mrope_interleaved: true, mrope_section: [11, 11, 10], rope_type: yarn,
          rope_theta: 10000000, partial_rotary_factor: 0.25, factor: 4.0,
          original_max_position_embeddings: 262144}
- source: vLLM's docs on dual batch overlap
  line: >-
    vllm serve deepseek-ai/DeepSeek-V2-Lite --trust-remote-code --data-parallel-size 2
    --enable-expert-parallel --enable-dbo --all2all-backend deepep_low_latency
  tiny: deepseek_v2
  settings: {data_parallel_size: 2, enable_expert_parallel: true, enable_dbo: true}
- source: a report in vLLM's issues
  line: >-
    vllm serve deepseek-ai/DeepSeek-V2-Lite-Chat --trust-remote-code -tp 1
    --served-model-name deepseek-r1 DeepSeek-R1 --gpu-memory-utilization 0.8 --enforce-eager --port 30000
  tiny: deepseek_v2
  settings: {served_model_name: [deepseek-r1, DeepSeek-R1], gpu_memory_utilization: 0.8,
    enforce_eager: true, port: 30000}
- source: a guide to decode context parallelism on GitHub
  line: vllm serve deepseek-ai/DeepSeek-V2-Lite --tensor-parallel-size 2 --decode-context-parallel-size 2
  tiny: deepseek_v2
  refused: lacks context parallelism
- source: recipes, DeepSeek/DeepSeek-V3.md
  line: vllm serve deepseek-ai/DeepSeek-R1-0528 --trust-remote-code --tensor-parallel-size 8 --enable_expert_parallel
  tiny: deepseek_v3
  stored: fp8
  settings: {tensor_parallel_size: 8, enable_expert_parallel: true}
- source: recipes, DeepSeek/DeepSeek-V3_1.md
  line: >-
    VLLM_RPC_TIMEOUT=18000000 vllm serve "deepseek-ai/DeepSeek-V3.1" --tensor-parallel-size 8
    --enable-expert-parallel --max-model-len 32768 --max-num-seqs 1024 --max-num-batched-tokens 32768
    --disable-log-requests --block-size 1 --trust-remote-code
  tiny: deepseek_v3
  stored: fp8
  settings: {tensor_parallel_size: 8, enable_expert_parallel: true, max_model_len: 32768,
    max_num_seqs: 1024, max_num_batched_tokens: 32768}
- source: recipes, DeepSeek/DeepSeek-V3_2-Exp.md
  line: vllm serve deepseek-ai/DeepSeek-V3.2-Exp -dp 8 --enable-expert-parallel
  tiny: deepseek_v32
  stored: fp8
  settings: {data_parallel_size: 8, enable_expert_parallel: true}
- source: recipes, DeepSeek/DeepSeek-V3_2-Exp.md
  line: >-
    VLLM_LOGGING_LEVEL=DEBUG vllm serve deepseek-ai/DeepSeek-V3.2-Exp --tensor-parallel-size 8
    --max-num-batched-tokens 32768 --trust-remote-code --no-enable-prefix-caching
    --disable-log-requests --kv-cache-dtype bfloat16 --gpu-memory-utilization 0.85 --block-size 1
  tiny: deepseek_v32
  stored: fp8
  settings: {log_level: debug, tensor_parallel_size: 8, max_num_batched_tokens: 32768,
    enable_prefix_caching: false, gpu_memory_utilization: 0.85}
- source: recipes, DeepSeek/DeepSeek-V3_2.md, less a doubled "serve"
  line: >-
    VLLM_MOE_USE_DEEP_GEMM=0 vllm serve deepseek-ai/DeepSeek-V3.2 --tensor-parallel-size 8
    --tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3
  tiny: deepseek_v32
  stored: fp8
  settings: {tensor_parallel_size: 8, tool_call_parser: deepseek_v32}
- source: recipes, moonshotai/Kimi-K2.md
  line: >-
    vllm serve moonshotai/Kimi-K2-Instruct --trust-remote-code --tokenizer-mode auto
    --tensor-parallel-size 8 --pipeline-parallel-size 2 --dtype bfloat16 --quantization fp8
    --max-model-len 2048 --max-num-seqs 1 --max-num-batched-tokens 1024 --enable-chunked-prefill
    --disable-log-requests --kv-cache-dtype fp8
  tiny: kimi
  refused: lacks pipeline parallelism
- source: recipes, moonshotai/Kimi-K2.md
  line: >-
    vllm serve moonshotai/Kimi-K2-Instruct --headless --data-parallel-start-rank 8 --port 8000
    --served-model-name kimi-k2 --trust-remote-code --data-parallel-size 16
    --data-parallel-size-local 8 --data-parallel-address 127.0.0.1 --data-parallel-rpc-port 13345
    --enable-expert-parallel --max-num-batched-tokens 8192 --max-num-seqs 256
    --gpu-memory-utilization 0.85 --enable-auto-tool-choice --tool-call-parser kimi_k2
  tiny: kimi
  refused: lacks a command for each node
- source: the hub's "Use this model", which is the same for every model
  line: vllm serve "moonshotai/Kimi-K2-Instruct"
  tiny: kimi
  stored: fp8
  settings: {}
- source: the hub's "Use this model"
  line: vllm serve "ibm-granite/granite-3.0-3b-a800m-instruct"
  tiny: granitemoe
  settings: {}
- source: Qwen2.5-VL's README
  line: >-
    vllm serve Qwen/Qwen2.5-VL-7B-Instruct --port 8000 --host 0.0.0.0 --dtype bfloat16
    --limit-mm-per-prompt image=5,video=5
  tiny: qwen2_5_vl
  settings: {host: 0.0.0.0, dtype: bfloat16, max_images: 5}
- source: recipes, Qwen/Qwen2.5-VL.md
  line: >-
    vllm serve Qwen/Qwen2.5-VL-72B-Instruct --host 0.0.0.0 --port 8000 --tensor-parallel-size 4
    --mm-encoder-tp-mode data --limit-mm-per-prompt '{"image":2,"video":0}'
  tiny: qwen2_5_vl
  settings: {host: 0.0.0.0, tensor_parallel_size: 4, max_images: 2}
- source: recipes, Qwen/Qwen2.5-VL.md
  line: >-
    vllm serve Qwen/Qwen2.5-VL-7B-Instruct --host 0.0.0.0 --port 8000 --data-parallel-size 4
    --limit-mm-per-prompt '{"image":2,"video":0}'
  tiny: qwen2_5_vl
  settings: {host: 0.0.0.0, data_parallel_size: 4, max_images: 2}
- source: a user's README on GitHub. Its port is our default for gRPC.
  line: >-
    vllm serve HuggingFaceTB/SmolVLM-256M-Instruct --gpu-memory-utilization 0.4
    --served-model-name gemma3 --host 0.0.0.0 --port 9000 --disable-log-requests
  tiny: idefics3
  settings: {gpu_memory_utilization: 0.4, served_model_name: gemma3, host: 0.0.0.0, port: 9000}
- source: card
  line: >-
    VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    --served-model-name model --max-num-seqs 8 --tensor-parallel-size 1 --max-model-len 1M --port 8000
    --trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_coder
    --reasoning-parser-plugin nano_v3_reasoning_parser.py --reasoning-parser nano_v3
  tiny: nemotron_h
  settings: {served_model_name: model, max_num_seqs: 8, max_model_len: 1048576,
    tool_call_parser: qwen3_coder}
- source: card
  line: >-
    vllm serve zai-org/GLM-5-FP8 --tensor-parallel-size 8 --gpu-memory-utilization 0.85
    --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 --tool-call-parser glm47
    --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-5-fp8
  tiny: glm_moe_dsa
  stored: fp8
  settings: {tensor_parallel_size: 8, gpu_memory_utilization: 0.85, speculative_tokens: 1,
    speculative_method: mtp,
    tool_call_parser: glm47, served_model_name: glm-5-fp8}
