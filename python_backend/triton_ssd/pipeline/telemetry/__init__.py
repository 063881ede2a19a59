"""What the pipeline tells about itself. Nothing here changes a round.

tracker     one request's stats, and its `timeline` if it asks for one
catalog     every metric
recorder    counts the rounds' events into those metrics
publisher   carries them to the metrics port and the log
"""
