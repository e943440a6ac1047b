version: 1
model: model
draft: draft
threads: 1
kv-cache-gb: 0.001
served-model-name: [tiny, other]
max_queue: 64
