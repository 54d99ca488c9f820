"""The same application on Ray Serve, for several machines.

serve run tensorserve.ray_serve:build min_replicas=2 max_replicas=8
"""

import os
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorserve.http.application import create_app
from tensorserve.settings import PREFIX, Settings


class ReplicaOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(4, ge=1)
    target_requests: float = Field(4, gt=0)
    """Requests in flight on each replica that autoscaling aims for."""
    cpus: float = Field(1, gt=0)
    gpus: float = Field(0, ge=0)
    settings: dict[str, Any] = {}
    """Any of tensorserve's settings, over those in each replica's environment."""


class _ReplicaApp:
    """Travels to the replica by pickle, and only there builds what cannot."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    @cached_property
    def _app(self) -> ASGIApp:
        return create_app(Settings(**self._settings), replicated=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_as_bytes(message: Message) -> None:
            # Ray pickles each message, which a memoryview does not allow.
            await send(
                {**message, "body": bytes(message["body"])} if "body" in message else message
            )

        await self._app(scope, receive, send_as_bytes)


def build(arguments: dict[str, Any]) -> Any:
    """An application builder, as `serve run` and Serve's config files call it."""
    options = ReplicaOptions.model_validate(arguments)
    # A replica that was given a GPU must not quietly run without it.
    given = {"threads": max(1, int(options.cpus)), "device": "cuda" if options.gpus else "cpu"}
    settings = given | options.settings
    max_requests, drain_timeout = (
        settings.get(
            name, os.environ.get(PREFIX + name.upper()) or Settings.model_fields[name].default
        )
        for name in ("max_requests", "drain_timeout")
    )

    class Replica:
        pass

    deployment = serve.deployment(
        serve.ingress(_ReplicaApp(settings))(Replica),
        name="tensorserve",
        ray_actor_options={"num_cpus": options.cpus, "num_gpus": options.gpus},
        autoscaling_config={
            "min_replicas": options.min_replicas,
            "max_replicas": max(options.min_replicas, options.max_replicas),
            "target_ongoing_requests": options.target_requests,
        },
        max_ongoing_requests=int(max_requests),
        max_queued_requests=int(max_requests),
        graceful_shutdown_timeout_s=float(drain_timeout),
    )
    return deployment.bind()
