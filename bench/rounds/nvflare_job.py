"""What runs inside NVFlare's job processes."""

from multiprocessing.connection import Client
from typing import Any

from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.workflows.fedavg import FedAvg

from bench.rounds.contender import hold
from bench.rounds.workload import add_block, make_task, update_block


class UnsavedFedAvg(FedAvg):
    """Its own workflow, spared from writing each round's model to disk."""

    def __init__(self, d: int, tensors: int, **options: Any) -> None:
        super().__init__(persistor_id="", **options)
        self._sizes = d, tensors

    def load_model(self) -> FLModel:
        return FLModel(ParamsType.FULL, params=make_task(*self._sizes).model)

    def save_model(self, model: FLModel) -> None:
        pass


class Site(Executor):
    """An executor, as the Client API would add up to a second of polling to each round."""

    def __init__(self, bench_port: int) -> None:
        super().__init__()
        self._pipe = Client(("127.0.0.1", bench_port))

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        received = from_shareable(shareable).data
        tensors = [received[name] for name in sorted(received)]
        hold(self._pipe, tensors)
        add_block(tensors, update_block(int(fl_ctx.get_identity_name().rpartition("-")[2])))
        return DXO(DataKind.WEIGHTS, received, {MetaKey.NUM_STEPS_CURRENT_ROUND: 1}).to_shareable()
