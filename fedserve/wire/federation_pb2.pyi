from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Caller(_message.Message):
    __slots__ = ("run", "client_id")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    run: str
    client_id: str
    def __init__(self, run: _Optional[str] = ..., client_id: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "shape", "dtype", "role", "aliases")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    role: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., role: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("caller",)
    CALLER_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("caller", "tensors", "layout_hash", "frozen_hash", "update_dtype", "config_json", "declared_order", "exit_after_seconds", "local", "code_bits", "privacy")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_HASH_FIELD_NUMBER: _ClassVar[int]
    FROZEN_HASH_FIELD_NUMBER: _ClassVar[int]
    UPDATE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    DECLARED_ORDER_FIELD_NUMBER: _ClassVar[int]
    EXIT_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    CODE_BITS_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    layout_hash: str
    frozen_hash: str
    update_dtype: str
    config_json: str
    declared_order: _containers.RepeatedScalarFieldContainer[str]
    exit_after_seconds: float
    local: _containers.RepeatedScalarFieldContainer[str]
    code_bits: int
    privacy: Privacy
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., layout_hash: _Optional[str] = ..., frozen_hash: _Optional[str] = ..., update_dtype: _Optional[str] = ..., config_json: _Optional[str] = ..., declared_order: _Optional[_Iterable[str]] = ..., exit_after_seconds: _Optional[float] = ..., local: _Optional[_Iterable[str]] = ..., code_bits: _Optional[int] = ..., privacy: _Optional[_Union[Privacy, _Mapping]] = ...) -> None: ...

class Privacy(_message.Message):
    __slots__ = ("epsilon", "delta", "limit", "rounds", "is_spent", "clip", "noise_multiplier")
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    IS_SPENT_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    epsilon: float
    delta: float
    limit: float
    rounds: int
    is_spent: bool
    clip: float
    noise_multiplier: float
    def __init__(self, epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., limit: _Optional[float] = ..., rounds: _Optional[int] = ..., is_spent: bool = ..., clip: _Optional[float] = ..., noise_multiplier: _Optional[float] = ...) -> None: ...

class PollRequest(_message.Message):
    __slots__ = ("caller", "evaluates")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    EVALUATES_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    evaluates: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., evaluates: bool = ...) -> None: ...

class PollResponse(_message.Message):
    __slots__ = ("assignment", "finished", "exit_after_seconds", "config_json", "has_correction", "privacy")
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    EXIT_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    HAS_CORRECTION_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    assignment: Assignment
    finished: Finished
    exit_after_seconds: float
    config_json: str
    has_correction: bool
    privacy: Privacy
    def __init__(self, assignment: _Optional[_Union[Assignment, _Mapping]] = ..., finished: _Optional[_Union[Finished, _Mapping]] = ..., exit_after_seconds: _Optional[float] = ..., config_json: _Optional[str] = ..., has_correction: bool = ..., privacy: _Optional[_Union[Privacy, _Mapping]] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("round", "model_hash")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MODEL_HASH_FIELD_NUMBER: _ClassVar[int]
    round: int
    model_hash: str
    def __init__(self, round: _Optional[int] = ..., model_hash: _Optional[str] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ("model_hash",)
    MODEL_HASH_FIELD_NUMBER: _ClassVar[int]
    model_hash: str
    def __init__(self, model_hash: _Optional[str] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("caller", "hash", "correction", "offset", "wide", "since", "large_chunks")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    WIDE_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    LARGE_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    hash: str
    correction: bool
    offset: int
    wide: bool
    since: str
    large_chunks: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., hash: _Optional[str] = ..., correction: bool = ..., offset: _Optional[int] = ..., wide: bool = ..., since: _Optional[str] = ..., large_chunks: bool = ...) -> None: ...

class DownloadResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    def __init__(self, chunk: _Optional[bytes] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("chunk", "header")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    header: UploadHeader
    def __init__(self, chunk: _Optional[bytes] = ..., header: _Optional[_Union[UploadHeader, _Mapping]] = ...) -> None: ...

class UploadHeader(_message.Message):
    __slots__ = ("caller", "assignment", "layout_hash", "num_examples", "payload_bytes", "checksum", "metrics", "step_sum", "quantised", "sender", "resume")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    CALLER_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_HASH_FIELD_NUMBER: _ClassVar[int]
    NUM_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    STEP_SUM_FIELD_NUMBER: _ClassVar[int]
    QUANTISED_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    assignment: Assignment
    layout_hash: str
    num_examples: int
    payload_bytes: int
    checksum: int
    metrics: _containers.ScalarMap[str, float]
    step_sum: float
    quantised: bool
    sender: int
    resume: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., layout_hash: _Optional[str] = ..., num_examples: _Optional[int] = ..., payload_bytes: _Optional[int] = ..., checksum: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., step_sum: _Optional[float] = ..., quantised: bool = ..., sender: _Optional[int] = ..., resume: bool = ...) -> None: ...

class SendResponse(_message.Message):
    __slots__ = ("received", "receipt")
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    received: int
    receipt: Receipt
    def __init__(self, received: _Optional[int] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("caller", "model_hash", "metrics", "num_examples")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    CALLER_FIELD_NUMBER: _ClassVar[int]
    MODEL_HASH_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    NUM_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    model_hash: str
    metrics: _containers.ScalarMap[str, float]
    num_examples: int
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., model_hash: _Optional[str] = ..., metrics: _Optional[_Mapping[str, float]] = ..., num_examples: _Optional[int] = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("accepted", "code", "reason")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    code: str
    reason: str
    def __init__(self, accepted: bool = ..., code: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class DeclineRequest(_message.Message):
    __slots__ = ("caller", "round", "reason", "layout_mismatch")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_MISMATCH_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    round: int
    reason: str
    layout_mismatch: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., round: _Optional[int] = ..., reason: _Optional[str] = ..., layout_mismatch: bool = ...) -> None: ...

class DeclineResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ("caller", "reason", "failed", "kept_round")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    KEPT_ROUND_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    reason: str
    failed: bool
    kept_round: int
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., reason: _Optional[str] = ..., failed: bool = ..., kept_round: _Optional[int] = ...) -> None: ...

class LeaveResponse(_message.Message):
    __slots__ = ("send_again",)
    SEND_AGAIN_FIELD_NUMBER: _ClassVar[int]
    send_again: bool
    def __init__(self, send_again: bool = ...) -> None: ...
