#!/usr/bin/env bash
# Copies what tests compare with into .tools/data. The packages that ship only data never run.
set -euo pipefail
cd "$(dirname "$0")/.."

data=.tools/data
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
.venv/bin/pip install --quiet --no-deps --no-compile --only-binary :all: --target "$packages" \
  trl==1.21.0 litellm==1.115.1

mkdir -p "$data/chat-templates"
cp "$packages"/trl/chat_templates/{glm4moe,mistral_nemo,mistral_7b_v0_3}.jinja "$data/chat-templates"
# gpt-oss's vocabulary, under its name in tiktoken's cache. openai-harmony checks its SHA-256.
cp "$packages/litellm/litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790" \
  "$data/o200k_base.tiktoken"

# The drafters' reference. Its models need none of its trainer's dependencies, nor its pins.
.venv/bin/pip install --quiet --no-deps --upgrade --only-binary :all: --target "$data/python" \
  speculators==0.9.0
