"""The front door. It owns the public ports, and checks the key, the limits and the types before Triton gets a byte.

`door` opens the ports. An HTTP request passes `connections` and `guard`, and then goes to the OpenAI endpoint or to
`triton_http`. A gRPC call goes to `triton_grpc`, which reads its `messages`. What a request may hold is in `structure`,
`bodies` and `tensors`. `link` makes the calls to Triton, and the responses wait for their clients in an `outbox`.

On every port, `keys` names the tenant, `offload` keeps large conversions off the loop, and `access` logs and counts
each request with a word from `causes`. `origins` keeps web pages out of the HTTP ports.
"""
