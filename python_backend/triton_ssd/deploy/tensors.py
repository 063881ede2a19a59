"""The names of the tensors between the models. The public ones are in `triton_ssd_client.tensors`."""

REQUEST, CHUNK = "request", "chunk"  # JSON, along the ensemble
CALL, REPLY = "call", "reply"  # MessagePack, to and from the draft and the target
