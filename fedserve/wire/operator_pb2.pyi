from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: str
    def __init__(self, run: _Optional[str] = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("status_json",)
    STATUS_JSON_FIELD_NUMBER: _ClassVar[int]
    status_json: str
    def __init__(self, status_json: _Optional[str] = ...) -> None: ...

class StartRunRequest(_message.Message):
    __slots__ = ("config_json",)
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    config_json: str
    def __init__(self, config_json: _Optional[str] = ...) -> None: ...

class SetRunStateRequest(_message.Message):
    __slots__ = ("run", "state")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[SetRunStateRequest.State]
        RUNNING: _ClassVar[SetRunStateRequest.State]
        PAUSED: _ClassVar[SetRunStateRequest.State]
        STOPPED: _ClassVar[SetRunStateRequest.State]
    STATE_UNSPECIFIED: SetRunStateRequest.State
    RUNNING: SetRunStateRequest.State
    PAUSED: SetRunStateRequest.State
    STOPPED: SetRunStateRequest.State
    RUN_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    run: str
    state: SetRunStateRequest.State
    def __init__(self, run: _Optional[str] = ..., state: _Optional[_Union[SetRunStateRequest.State, str]] = ...) -> None: ...

class SetRunSettingsRequest(_message.Message):
    __slots__ = ("run", "settings_json")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    run: str
    settings_json: str
    def __init__(self, run: _Optional[str] = ..., settings_json: _Optional[str] = ...) -> None: ...

class SetRunSettingsResponse(_message.Message):
    __slots__ = ("changes_json",)
    CHANGES_JSON_FIELD_NUMBER: _ClassVar[int]
    changes_json: str
    def __init__(self, changes_json: _Optional[str] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("run", "after", "last")
    RUN_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    run: str
    after: int
    last: int
    def __init__(self, run: _Optional[str] = ..., after: _Optional[int] = ..., last: _Optional[int] = ...) -> None: ...

class HistoryResponse(_message.Message):
    __slots__ = ("record_json",)
    RECORD_JSON_FIELD_NUMBER: _ClassVar[int]
    record_json: str
    def __init__(self, record_json: _Optional[str] = ...) -> None: ...

class RevokeRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class RevokeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DashboardRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DashboardResponse(_message.Message):
    __slots__ = ("url",)
    URL_FIELD_NUMBER: _ClassVar[int]
    url: str
    def __init__(self, url: _Optional[str] = ...) -> None: ...
