"""What the rounds around the passes cost and bring. These measurements build on the stand-ins in `tests/support/`.

sweep        how much a tuned constant of `speculation/` matters
dialogues    what lookup finds in recorded dialogues
lookups      what a search of lookup costs
gap          where the time between two passes goes, with the models of `gap_models`
vllm_round   our work around a step of vLLM, from the times that `stamps` takes
burdens      how long a heavy request holds up the others

Each script's docstring, which `--help` prints too, has its command and its method.
"""
