"""What one request may hold. docs/serving.md lists these."""

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_CHARS = 256
MAX_BIASES = 1024  # also bounds stop_token_ids
MAX_TOKENIZE_CHARS = 1 << 20
CLIENT_STALL_S = 30.0  # to send the next part of a body, or to take the next part of a stream
