"""What a call can raise. The kinds are the same over gRPC and HTTP."""


class ClientError(Exception):
    """The base of the others."""


class InvalidRequestError(ClientError):
    """The request is wrong, and would be refused again."""


class UnavailableError(ClientError):
    """No server answered, or not in time."""


class ServerError(ClientError):
    """The server took the request and could not finish it."""
