"""Joining a Ray cluster that the user runs. Importing this imports neither Ray nor torch."""

import logging

from draftwood.spec.errors import UserError, first_line


def join_ray(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # Ray's errors share no type
        raise UserError(f"cannot join the Ray cluster at {address}: {first_line(error)}") from None
