"""The front door. It owns the public ports, and checks the key, the limits and the types before Triton gets a byte.

Triton parses a body before any model sees it, and ordinary mistakes crash it there. Start with `door.py`.

connections  accepts HTTP connections, and `middleware` admits their requests and reads their bodies
triton_http  Triton's HTTP and metrics ports. The gateway is the third HTTP port.
triton_grpc  Triton's gRPC port, whose messages come from `grpc_reader`
limits       what clients may ask, and the refusal when they ask more
structure    parses JSON and protobuf within those limits, and `bodies` and `tensors` check what they hold
link         makes the calls to Triton, whose responses wait for their clients in an `outbox`
keys         the API keys, and the tenant of each
access       the log line and the count of each request
offload      keeps large conversions off the event loop
"""
