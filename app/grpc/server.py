"""The gRPC server of one worker."""

from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from tritonclient.grpc import service_pb2

from tensorserve.dataplane.plane import DataPlane
from tensorserve.grpc import inference, management
from tensorserve.grpc.calls import guarded
from tensorserve.grpc.health import Health
from tensorserve.settings import Settings

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def _management_handler(plane: DataPlane, name: str) -> Any:
    method = _SERVICE.methods_by_name[name]
    given, made = (
        getattr(service_pb2, each.name) for each in (method.input_type, method.output_type)
    )
    call = guarded(plane, name, management.CALLS[name], name in management.PUBLIC)
    return grpc.unary_unary_rpc_method_handler(
        call, given.FromString, lambda fields: made(**fields or {}).SerializeToString()
    )


def _credentials(settings: Settings) -> Any:
    if not (settings.tls_key_file and settings.tls_cert_file):
        return None
    pair = settings.tls_key_file.read_bytes(), settings.tls_cert_file.read_bytes()
    return grpc.ssl_server_credentials([pair])


async def start_server(plane: DataPlane) -> grpc.aio.Server:
    settings = plane.settings
    options = {
        "grpc.max_receive_message_length": min(settings.max_body_bytes, 2**31 - 1),
        # Workers share the port. A lone one must not share it with another server by accident.
        "grpc.so_reuseport": int(settings.workers > 1),
        "grpc.max_connection_idle_ms": min(settings.keep_alive_timeout * 1000, 2**31 - 1),
    }
    server = grpc.aio.server(options=[(name, int(value)) for name, value in options.items()])
    handlers = {name: _management_handler(plane, name) for name in management.CALLS} | {
        "ModelInfer": grpc.stream_unary_rpc_method_handler(
            guarded(plane, "ModelInfer", inference.infer)
        ),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(
            guarded(plane, "ModelStreamInfer", inference.stream_infer)
        ),
    }
    server.add_registered_method_handlers(_SERVICE.full_name, handlers)
    add_HealthServicer_to_server(Health(plane, _SERVICE.full_name), server)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = f"{host}:{settings.grpc_port}"
    try:
        if credentials := _credentials(settings):
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(f"cannot serve gRPC on {address}; is the port in use?") from None
    await server.start()
    return server
