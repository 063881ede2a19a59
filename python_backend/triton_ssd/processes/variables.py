"""`serve` changes some environment variables for Triton's sake. A program that a model starts gets the user's own."""

import os

USERS_PREFIX = "TRITON_SSD_USERS_"  # before the name of a variable that was changed. Empty means that it was not set.


def users_variables() -> dict[str, str]:
    variables = dict(os.environ)
    for kept_as in [name for name in variables if name.startswith(USERS_PREFIX)]:
        name = kept_as.removeprefix(USERS_PREFIX)
        variables.pop(name, None)
        if value := variables.pop(kept_as):
            variables[name] = value
    return variables
