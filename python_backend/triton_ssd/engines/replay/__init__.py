"""A target and a draft that say what a real pair says, and take as long as a GPU would. `bench --simulate` runs them.

recording  the target's text for each prompt, and the modelled time of a pass
answers    what the real draft says at any node, kept on disk
clock      the time of a simulation, which stands still while the real draft runs
engines    the target and the draft
"""
