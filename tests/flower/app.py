"""A Flower app in which node 0 sends NaN in the first round and lies in the second."""

import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedserve.flower.strategy import Robust

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    step = 1.0
    if context.node_config["index"] == 0:
        step = np.nan if message.content["config"]["server-round"] == 1 else 1e6
    arrays = ArrayRecord([array + step for array in message.content["arrays"].to_numpy_ndarrays()])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 5})})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    strategy = Robust(fraction_evaluate=0.0, min_train_nodes=4, min_available_nodes=4)
    result = strategy.start(grid, ArrayRecord([np.zeros(2, np.float32)]), num_rounds=2)
    Path(context.run_config["out"]).write_text(json.dumps(result.arrays["0"].numpy().tolist()))
