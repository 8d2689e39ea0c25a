"""The models and flags that the end-to-end tests serve."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Small enough that short tests meet chunked prefill and preemption.
STEP_TOKENS = 64
CACHE_TOKENS = 768
TIGHT_FLAGS = (
    "--device=cpu",
    "--dtype=float32",
    "--served-model-name=test",
    "--max-num-seqs=16",
    f"--max-num-batched-tokens={STEP_TOKENS}",
    f"--kv-cache-tokens={CACHE_TOKENS}",
)
# For tests of the processes around the engine: the quickest start, and a step for each token.
EAGER_FLAGS = ("--device=cpu", "--enforce-eager", "--kv-cache-tokens=65536")
QUICK_FLAGS = (*EAGER_FLAGS, "--speculative-tokens=0")
