"""What each of our Triton models takes."""

from triton_ssd.api.declaration import TEXT, tensors_of
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.stock import StockInputs
from triton_ssd_client.tensors import MODEL

REQUEST, CHUNK = "request", "chunk"  # JSON, along the ensemble
CALL, REPLY = "call", "reply"  # MessagePack, to and from the draft and the target

# A request's parameters that are no inputs:
REQUEST_ID = "id"  # Over HTTP, Triton 2.51 passes it on as one.
TICKET = "ssd_ticket"  # from the front door, as cancellation.py describes
CHOICES = "ssd_choices"  # from the gateway: a random name that the choices of one answer share
TRITONS_OWN = ("triton_", "binary_data_")  # Their names start so.

ALL_INPUTS = tensors_of(Inputs) | tensors_of(StockInputs)

CALLABLE = {MODEL: ALL_INPUTS, "preprocessing": ALL_INPUTS, "orchestrator": {REQUEST: TEXT}}  # by clients
GENERATING = (MODEL, "orchestrator")
INNER = ("draft", "target", "postprocessing")
INNER_MODEL = "only the orchestrator may call this model; send requests to `ensemble`"
