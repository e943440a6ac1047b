"""The wheel in dist/, installed outside the checkout: `make test-wheel`."""

import os

collect_ignore_glob = [] if os.environ.get("WHEEL_TESTS") else ["test_*.py"]
