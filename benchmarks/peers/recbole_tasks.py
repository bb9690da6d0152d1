"""What the benchmarks ask of RecBole. `peers.run` starts it in RecBole's environment."""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model

_WARM_UP_STEPS = 2


def rates(model: str, batch_sizes: list[int], seconds: float, config: dict[str, Any] | None = None) -> list[float]:
    """Rows a second at each batch size: RecBole's loader, loss and Adam, as its trainer runs them."""
    settings = {
        "data_path": ".",
        "embedding_size": 64,
        "use_gpu": False,
        "load_col": {"inter": ["user_id", "item_id"]},
        "eval_args": {"split": {"RS": [1, 0, 0]}, "order": "RO", "group_by": "none", "mode": "full"},
    }
    configuration = Config(model=model, dataset="log", config_dict=settings | (config or {}))
    loader = data_preparation(configuration, create_dataset(configuration))[0]
    network = get_model(model)(configuration, loader._dataset)
    optimizer = torch.optim.Adam(network.parameters(), lr=configuration["learning_rate"])
    found = []
    for batch_size in batch_sizes:
        configuration["train_batch_size"] = batch_size
        sized = type(loader)(configuration, loader._dataset, loader._sampler, shuffle=True)
        rows, start = 0, time.perf_counter()
        for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(sized)), 1):
            optimizer.zero_grad()
            network.calculate_loss(batch).backward()
            optimizer.step()
            rows += len(batch)
            if step == _WARM_UP_STEPS:
                rows, start = 0, time.perf_counter()
            elif step > _WARM_UP_STEPS and time.perf_counter() - start > seconds:
                break
        found.append(rows / (time.perf_counter() - start))
    return found


if __name__ == "__main__":
    task, arguments = sys.argv[1], json.loads(sys.argv[2])
    # RecBole reads the command line as its own settings.
    del sys.argv[1:]
    codes = np.load("pairs.npz")
    Path("log").mkdir()
    frame = pd.DataFrame({"user_id:token": codes["users"], "item_id:token": codes["items"]})
    frame.to_csv("log/log.inter", sep="\t", index=False)
    Path("result.json").write_text(json.dumps(globals()[task](**arguments)))
