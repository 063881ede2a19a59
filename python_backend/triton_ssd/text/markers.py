"""What sets a thought apart in the content of an earlier answer."""

THINK, THINK_END = "<think>", "</think>"
