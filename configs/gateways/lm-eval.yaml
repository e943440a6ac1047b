# OPENAI_API_KEY=$DRAFTWOOD_API_KEY lm-eval run --config lm-eval.yaml --tasks TASK
model: local-completions
model_args:
  model: smol
  base_url: http://127.0.0.1:8000/v1/completions
  tokenizer_backend: remote # the server tokenizes, so lm-eval needs no copy of the model
  auth_token: YOUR_API_KEY # the tokenizer's requests do not read OPENAI_API_KEY
  num_concurrent: 2
batch_size: 4
