"""The front door. It owns the public ports, and checks the key, the limits and the types before Triton gets a byte.

door.py         opens the ports, on an event loop of their own
connections.py  HTTP: how many connections there are, and how long a request may take to arrive
guard.py        HTTP: the key and the body of each request, and its client's leaving
triton_http.py  Triton's HTTP and metrics ports, behind the guard
triton_grpc.py  the gRPC port
checks.py       what a request may hold
link.py         the calls to Triton
outbox.py       what clients have yet to read
limits.py, key.py
"""
