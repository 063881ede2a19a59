"""How large the stores of a native decoder are."""

from typing import NamedTuple


class StoreSizes(NamedTuple):
    slots: int  # for the mixers' values of every token
    recent: int = 0  # places for their recent values. 0 if no mixer has any.
    states: int = 0  # Each open sequence has one, and the rest are saved ones. 0 if no mixer has a state.
    reserve: int = 0  # of the slots, and of the places: what only a pass's chunk of prompts may take
    sequences: int = 0  # the most that may be open, which leaves states to save. 0: one for each state, if any.
