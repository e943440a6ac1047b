# LiteLLM's proxy in front of two servers that were started with --served-model-name smol:
#   litellm --config litellm.yaml --host 127.0.0.1 --port 4000
model_list:
  - model_name: smol
    litellm_params:
      model: openai/smol
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/DRAFTWOOD_API_KEY
  - model_name: smol
    litellm_params:
      model: openai/smol
      api_base: http://127.0.0.1:8001/v1
      api_key: os.environ/DRAFTWOOD_API_KEY

router_settings:
  num_retries: 4
  allowed_fails: 0 # a server that is down, draining or full leaves the rotation at once
  cooldown_time: 5

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
