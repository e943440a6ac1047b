# LiteLLM's proxy in front of two servers, started with --served-model-name small and large. Clients ask for `auto`.
#   litellm --config litellm-routing.yaml --host 127.0.0.1 --port 4000
model_list:
  - model_name: auto
    litellm_params:
      model: auto_router/complexity_router
      complexity_router_config:
        tiers: { SIMPLE: small, MEDIUM: large, COMPLEX: large, REASONING: large }
      complexity_router_default_model: large
  - model_name: small
    litellm_params:
      model: openai/small
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/DRAFTWOOD_API_KEY
  - model_name: large
    litellm_params:
      model: openai/large
      api_base: http://127.0.0.1:8001/v1
      api_key: os.environ/DRAFTWOOD_API_KEY

router_settings:
  num_retries: 0 # the other model is the retry
  context_window_fallbacks: [{ auto: [large] }, { small: [large] }]
  fallbacks: [{ auto: [large, small] }, { small: [large] }, { large: [small] }]

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
