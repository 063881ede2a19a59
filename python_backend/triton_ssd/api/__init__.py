"""The one schema of a request and its response, which every port and the client's options come from.

inputs       each input of the public model, with its type, its range and its meaning
messages     what the `messages` and `tools` of a chat may hold
stock        the further names that TensorRT-LLM's stock ensemble uses
outputs      each output, and how a chunk of the pipeline's fills it
declaration  how an input is declared and checked, with `values` for the types that settings share
json_reader  the one reader of the JSON that clients send
tensors      the tables of tensors that follow from those declarations
requests     from checked inputs to the pipeline's request, with `prompting` and `thinking` for its prompt and grammar
intake       the threads on which requests are made
envelopes    what the models of the ensemble send each other
cancellation a request's ticket, and how it is cancelled by that
"""
