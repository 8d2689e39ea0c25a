"""AdminService: each action of the HTTP API, with its JSON as a message."""

from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass

from moesaic.router.api.action import Action
from moesaic.router.api.admin import ACTIONS
from moesaic.router.router import Router
from moesaic.rpc.calls import StatusContext, admit, serving
from moesaic.rpc.registration import ADMIN_SERVICE


class AdminService:
    """Has a method for each action, since Serve finds one by its name."""

    def __init__(self, router: Router) -> None:
        self._administered = router


def _method(action: Action) -> Any:
    reply = GetMessageClass(ADMIN_SERVICE.methods_by_name[action.rpc].output_type)

    async def method(self: AdminService, request: Any, grpc_context: StatusContext) -> Any:
        with serving(router := self._administered, grpc_context, action.rpc, admin=True):
            admit(router, request)
            fields = action.fields.read(MessageToDict(request, preserving_proto_field_name=True))
            return ParseDict(await action.run(router, fields), reply(), ignore_unknown_fields=True)

    method.__name__ = action.rpc
    return method


for _action in ACTIONS:
    setattr(AdminService, _action.rpc, _method(_action))
