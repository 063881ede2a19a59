"""With this folder on its path, a draft takes all the steps of a call, as if the target were the slower model."""

from triton_ssd.speculation.stop_flag import StopFlag

StopFlag.is_set = lambda flag, call: False
