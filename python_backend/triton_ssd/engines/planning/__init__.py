"""What is decided before a model loads.

plan        the engine and dtype of a checkpoint
devices     where each model runs
capacity    what an engine is asked to hold, and the memory that this takes
preflight   what would stop a load, found without reading any weights
"""
