"""What a session's handles hold, to and from messages."""

from opwire_ops.errors import Error
from opwire_protos.errors import code_of, make_error, shortened_message
from opwire_protos.v1.session_pb2 import Failure


def encode_failure(error: Error) -> Failure:
    message, node = shortened_message(error), error.node or ""
    return Failure(code=code_of(error), reason=error.reason, message=message, node=node)


def decode_failure(failure: Failure) -> Error:
    return make_error(failure.code, failure.message, failure.reason, failure.node or None)
